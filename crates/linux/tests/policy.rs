//! Each rule is loaded by its own tool, read back and judged. The kernel then shows whether the judgement was right.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use sidelane_flow::{Flow, Protocol};
use sidelane_linux::conntrack::Conntrack;
use sidelane_linux::policy::Policy;
use sidelane_policy::{Direction, Subject};
use sidelane_testbed::{Network, PATIENCE, Process, patient};

const PORT: u16 = 7000;
const SERVER_INDEX: u32 = 12;
/// A packet takes microseconds. One that is later than this can only make a wrong objection go unnoticed.
const SILENCE: Duration = Duration::from_millis(2);

/// The server's socket and the client's.
enum Ends {
    Tcp([TcpStream; 2]),
    Udp([UdpSocket; 2]),
}

impl Ends {
    fn flow(&self) -> Flow {
        match self {
            Self::Tcp([it, _]) => Flow::new(Protocol::Tcp, it.local_addr().unwrap(), it.peer_addr().unwrap()),
            Self::Udp([it, _]) => Flow::new(Protocol::Udp, it.local_addr().unwrap(), it.peer_addr().unwrap()),
        }
    }

    /// Whether a byte gets through each way.
    fn talk(&self, limit: Duration) -> bool {
        [(0, 1), (1, 0)].into_iter().all(|(from, to)| match self {
            Self::Tcp(ends) => {
                ends[to].set_read_timeout(Some(limit)).unwrap();
                (&ends[from]).write_all(b"x").and_then(|()| (&ends[to]).read_exact(&mut [0])).is_ok()
            }
            Self::Udp(ends) => {
                // An earlier rule's rejection may wait there.
                ends.iter().for_each(|end| _ = end.take_error());
                ends[to].set_read_timeout(Some(limit)).unwrap();
                ends[from].send(b"x").and_then(|_| ends[to].recv(&mut [0])).is_ok()
            }
        })
    }
}

/// A server with connections to spare, since one that has met a drop is slow to recover.
struct Trial {
    network: Network,
    udp: [Ends; 2],
    tcp: [Vec<Ends>; 2],
}

impl Trial {
    fn new(cases: usize) -> Self {
        let network = Network::new();
        let Network { client, server } = &network;
        server.nft("table inet tracking { chain c { type filter hook input priority 9; ct state new; }; }");
        let addresses: [[IpAddr; 2]; 2] =
            [[server.ipv4().into(), client.ipv4().into()], [server.ipv6().into(), client.ipv6().into()]];
        let udp = addresses.map(|[ours, theirs]| {
            let ends = [(server, ours, PORT), (client, theirs, 0)];
            let ends = ends.map(|(host, ip, port)| host.run(|| UdpSocket::bind((ip, port)).unwrap()));
            (0..2).for_each(|end| ends[end].connect(ends[1 - end].local_addr().unwrap()).unwrap());
            Ends::Udp(ends)
        });
        assert!(udp.iter().all(|ends| ends.talk(PATIENCE)));
        let tcp = addresses.map(|[ours, _]| {
            let listener = server.run(|| TcpListener::bind((ours, PORT)).unwrap());
            let connect = |_| {
                let peer = TcpStream::connect(SocketAddr::new(ours, PORT)).unwrap();
                Ends::Tcp([listener.accept().unwrap().0, peer].map(patient))
            };
            client.run(|| (0..cases).map(connect).collect())
        });
        Self { network, udp, tcp }
    }

    fn sh(&self, script: &str) {
        Process::spawn(self.network.server.command("sh").args(["-ec", script]), PATIENCE).wait().success();
    }

    /// TCP and UDP over IPv4, and then over IPv6.
    fn judge(&self, case: usize) -> [(&Ends, Result<(), String>); 4] {
        self.network.server.run(|| {
            let (mut policy, mut conntrack) = (Policy::open().unwrap(), Conntrack::open().unwrap());
            [&self.tcp[0][case], &self.udp[0], &self.tcp[1][case], &self.udp[1]].map(|ends| {
                let (flow, directions) = (ends.flow(), &[Direction::In, Direction::Out]);
                let connection = conntrack.find(&flow).unwrap().map(|entry| entry.connection);
                let subject =
                    Subject { flow, directions, owner: 0, mark: 0, traffic_class: 0, is_symmetric: true, connection };
                let cgroup = policy.cgroup_of(&flow, None);
                (ends, policy.judge(&subject, SERVER_INDEX, cgroup))
            })
        })
    }

    /// Asserts that the flows that pass are exactly those that the kernel carries. Returns how many do.
    #[track_caller]
    fn compare(&self, case: usize, rule: &str) -> usize {
        let agrees = |(ends, verdict): &(&Ends, Result<(), String>)| {
            let talks = ends.talk(if verdict.is_ok() { PATIENCE } else { SILENCE });
            assert_eq!(talks, verdict.is_ok(), "`{rule}` on {}: {verdict:?}", ends.flow());
            talks
        };
        self.judge(case).into_iter().filter(agrees).count()
    }
}

fn lines(text: &str) -> Vec<&str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect()
}

/// Each line is a hook, and what its chain holds.
fn nft_script(line: &str) -> String {
    let (hook, rules) = line.split_once(' ').unwrap();
    let (family, device) = if hook.ends_with("gress") { ("netdev", "device server0") } else { ("inet", "") };
    let (hook, priority) = if hook == "raw" { ("prerouting", -300) } else { (hook, 0) };
    format!(
        "add table inet t; delete table inet t; add table netdev t; delete table netdev t
        table {family} t {{
            set hosts {{ type ipv4_addr; flags timeout; counter; elements = {{ 198.18.0.1 timeout 1h }}; }}
            set nets {{ type ipv6_addr; flags interval; elements = {{ fd00:17::/64, fd00:18::-fd00:18::1 }}; }}
            set pairs {{ type ipv4_addr . inet_proto . inet_service; flags interval;
                elements = {{ 198.18.0.0/24 . udp . 6000-8000 }}; }}
            set metered {{ type inet_service; limit rate over 1/second; elements = {{ 7000 }}; }}
            set seen {{ type inet_service; flags dynamic; }}
            counter total {{ }}
            quota share {{ over 1 mbytes; }}
            chain back {{ meta l4proto udp return; accept; }}
            chain c {{ type filter hook {hook} {device} priority {priority}; meta l4proto ipv6-icmp accept; {rules}; }}
        }}"
    )
}

#[test]
fn nftables_rules_are_judged_as_the_kernel_applies_them() {
    let rules = lines(
        r#"input counter; counter name total; log group 1; meta nftrace set 0; limit rate 1/hour accept
        input tcp dport 22 drop; udp dport > 7000 drop; tcp dport < 7000 drop; udp dport != 6999-7000 drop
        input tcp dport >= 7000 drop
        input udp dport <= 7000 reject
        output tcp sport 7000 drop; udp dport 7000 drop
        postrouting ip daddr 198.18.0.0/31 drop; ip6 daddr fd00:18::2 drop
        prerouting ip6 saddr fd00:18::/64 meta l4proto udp drop; ip protocol tcp drop
        input tcp dport { 22, 80 } drop; udp dport { 53, 7000 } drop
        input tcp dport { 1-6999, 7001-9000 } drop; udp dport { 22, 6990-7010 } drop
        input ip saddr @hosts drop; ip6 daddr @nets drop
        input ip saddr != @hosts drop; ip6 saddr @nets drop
        input ip saddr . ip protocol . th dport @pairs drop
        input meta l4proto . th dport vmap { tcp . 7000 : accept, udp . 1 : accept, * : drop }
        input ct state vmap { established : jump back, invalid : drop }; drop
        input goto back; drop
        input policy drop; goto back
        input jump { udp dport 7000 drop; }
        input policy drop; ct state established,related accept
        input ct state new drop; ct status dnat drop; ct mark 1 drop; ct direction reply drop
        raw ct state established accept; meta nfproto ipv4 drop
        input iifname "serv*" meta l4proto udp drop; iifname "server" drop; iif lo drop; oifname "server0" drop
        output oif server0 tcp sport 7000 drop; oifname != { "server0", "lo" } drop
        output meta skuid 1-1000 drop; meta skuid 0 meta l4proto udp drop; meta mark != 0 drop; ip dscp cs1 drop
        input tcp flags & (syn | fin) == syn | fin drop; tcp flags syn tcp option maxseg size set 500; tcp flags == 0 drop
        input tcp flags & ack == ack drop
        input ip frag-off & 0x3fff != 0 drop; exthdr frag exists drop; rt type 0 drop; meta pkttype != host drop
        prerouting fib saddr . iif oif missing drop; fib saddr oif 0 drop; fib daddr type != local drop
        output fib daddr type unicast meta nfproto ipv6 drop
        prerouting meta mark set ct mark; ct mark set meta mark; tcp dport 22 meta mark set 1
        ingress ip saddr 198.18.0.1 udp dport 7000 drop; ether type arp counter
        egress tcp sport 7000 ip6 daddr fd00:18::1 drop"#,
    );
    let trial = Trial::new(rules.len());
    for (case, rule) in rules.iter().enumerate() {
        trial.network.server.nft(&nft_script(rule));
        trial.compare(case, rule);
    }
}

#[test]
fn what_acts_on_packets_or_cannot_be_told_is_named() {
    let trial = Trial::new(1);
    for (rule, deed) in [
        ("input limit rate over 200/second drop", "may drop"),
        ("input quota over 1 mbytes drop", "may drop"),
        ("input quota name share drop", "may drop"),
        ("input th dport @metered drop", "may drop"),
        ("input meta length > 1000 drop", "may drop"),
        ("input @th,200,8 7 drop", "may drop"),
        ("input numgen random mod 9 0 drop", "may drop"),
        ("input update @seen { th dport }", "would apply `update @seen` to"),
        ("output meta mark set 1", "would apply `meta set` to"),
        ("output @nh,8,8 set 4", "would apply `payload set` to"),
        ("raw ct zone set 5", "would apply `ct zone set` to"),
    ] {
        trial.network.server.nft(&nft_script(rule));
        let listed = trial.network.server.nft("list chain inet t c");
        for (_, verdict) in trial.judge(0) {
            let (objection, end) =
                (verdict.unwrap_err(), format!(") of chain c in nftables table inet t {deed} its packets"));
            assert!(objection.starts_with("rule 2 (handle ") && objection.ends_with(&end), "{objection}\n{listed}");
        }
    }
    trial.network.server.nft("add table inet t { flags dormant; }");
    assert_eq!(trial.compare(0, "dormant"), 4);
}

/// Each line has rules, apart by semicolons. One that begins with a 4 or a 6 is only for that version of IP.
const IPTABLES: &str = "
    INPUT -m comment --comment c; INPUT -m limit --limit 1/hour -j NFLOG; OUTPUT -m statistic --mode random --probability 0.5 -j ACCEPT
    INPUT -p tcp --dport 22 -j DROP; INPUT -p udp ! --dport 6999:7000 -j DROP; INPUT -p tcp --sport 7000 -j DROP
    INPUT -p tcp --dport 7000 -j DROP
    OUTPUT ! -p tcp -m mark --mark 0/1 -j REJECT
    4INPUT -s 198.18.0.0/31 -p udp -j DROP; 6OUTPUT ! -d fd00:18::1 -j DROP; 6INPUT -d fd00:18::/64 -p tcp -j DROP
    INPUT -i serv+ -p udp -j DROP; INPUT -i server -j DROP; OUTPUT ! -o server0 -j DROP
    INPUT -p tcp -m multiport --dports 22,6000:6999,7001 -j DROP; INPUT -p udp -m multiport --ports 22,6990:7010 -j DROP
    4INPUT -m iprange --src-range 198.18.0.0-198.18.0.1 -j DROP; 6INPUT -m iprange ! --dst-range fd00:18::2-fd00:18::9 -j DROP
    INPUT -m conntrack --ctstate NEW,INVALID,UNTRACKED,DNAT -j DROP; INPUT -p udp -m state --state ESTABLISHED -j DROP
    INPUT -m conntrack ! --ctstate ESTABLISHED -j DROP; INPUT -m connmark --mark 1 -j DROP; INPUT -m pkttype --pkt-type multicast -j DROP
    INPUT -m addrtype ! --dst-type LOCAL -j DROP; OUTPUT -p tcp -m addrtype --src-type LOCAL -j DROP
    OUTPUT -m owner --uid-owner 1-1000 -j DROP; OUTPUT -p udp -m owner --uid-owner 0 -j DROP
    INPUT -p tcp --syn -j DROP; INPUT -p tcp --tcp-flags ALL NONE -j DROP; 4INPUT -f -j DROP; 6INPUT -m rt --rt-type 0 -j DROP
    INPUT -m policy --dir in --pol ipsec -j DROP; INPUT -p udp -m policy --dir in --pol none -j DROP
    back -p udp -j RETURN; back -j ACCEPT; INPUT -j back; INPUT -j DROP
    back -p udp -j RETURN; back -j DROP; INPUT -g back; INPUT -j DROP
    4INPUT -m set --match-set hosts src -j DROP; 6INPUT -m set --match-set nets dst -j DROP
    6INPUT -m set ! --match-set nets src -j DROP
    4INPUT -m set --match-set services dst,dst -j DROP; 4INPUT -m set --match-set services src -j DROP
    INPUT -p tcp -m set --match-set ports dst -j DROP; 4OUTPUT -m set --match-set block dst -j DROP
    4INPUT -m set --match-set links dst,dst,src -j DROP";

fn compare_iptables(variant: &str) {
    let cases = lines(IPTABLES);
    let trial = Trial::new(cases.len() + 2);
    trial.sh("ipset restore <<END
        create hosts hash:ip timeout 0 counters\nadd hosts 198.18.0.1
        create nets hash:net family inet6\nadd nets fd00:18::/64\nadd nets fd00:18::2 nomatch
        create services hash:ip,port\nadd services 198.18.0.2,udp:7000
        create ports bitmap:port range 1-8000\nadd ports 7000
        create block bitmap:ip range 10.0.0.0/24
        create links hash:ip,port,net\nadd links 198.18.0.2,tcp:7000,198.18.0.0/24\nEND");
    let load = |table: &str, line: &str| {
        let restore = |(tool, other)| {
            let rules = line.split("; ").filter(|rule| !rule.starts_with(other));
            let rules: String = rules.map(|rule| format!("-A {}\n", rule.trim_start_matches(['4', '6']))).collect();
            let discovery = "-A INPUT -p 58 -j ACCEPT\n-A OUTPUT -p 58 -j ACCEPT\n";
            let start = if table == "raw" { "" } else { discovery };
            format!("{tool}-{variant}-restore <<END\n*{table}\n:back - [0:0]\n{start}{rules}COMMIT\nEND\n")
        };
        trial.sh(&[("iptables", '6'), ("ip6tables", '4')].map(restore).concat());
    };
    for (case, line) in cases.iter().enumerate() {
        load("filter", line);
        trial.compare(case, line);
    }
    load("filter", "INPUT -m conntrack --ctstate UNTRACKED -j DROP");
    load(
        "mangle",
        "PREROUTING -j CONNMARK --restore-mark; OUTPUT -j MARK --set-mark 0; PREROUTING -m rpfilter --invert -p tcp -j DROP",
    );
    load("raw", "PREROUTING -p udp -j CT --notrack");
    assert_eq!(trial.compare(cases.len(), "notrack"), 2);
    load("raw", "OUTPUT -p tcp -j CT --zone 5; PREROUTING -p udp -m recent --set");
    let objections = trial.judge(cases.len() + 1).map(|(_, verdict)| verdict.unwrap_err());
    for (objection, parts) in objections.iter().zip([["chain OUTPUT", "`CT`"], ["chain PREROUTING", "`recent`"]]) {
        assert!(objection.starts_with("rule 1 ") && parts.iter().all(|part| objection.contains(part)), "{objection}");
    }
}

#[test]
fn iptables_nft_rules_are_judged_as_the_kernel_applies_them() {
    compare_iptables("nft");
}

#[test]
fn legacy_iptables_rules_are_judged_as_the_kernel_applies_them() {
    compare_iptables("legacy");
}

#[test]
fn a_tc_filter_keeps_back_only_what_it_matches() {
    let trial = Trial::new(3);
    let divert = "action mirred egress redirect dev lo";
    trial.sh("tc qdisc add dev server0 root pfifo_fast; tc qdisc add dev server0 clsact");
    trial.sh(&format!("tc filter add dev server0 ingress protocol ip pref 1 u32 match ip dport 22 0xffff {divert}"));
    assert_eq!(trial.compare(0, "another port"), 4);
    trial.sh(&format!("tc filter add dev server0 ingress protocol ip pref 2 u32 match ip protocol 17 0xff {divert}"));
    assert_eq!(trial.compare(1, "UDP over IPv4"), 3);
    trial
        .sh(&format!("tc filter add dev server0 egress protocol ipv6 pref 3 u32 match ip6 sport 7000 0xffff {divert}"));
    assert_eq!(trial.compare(2, "IPv6 too"), 1);
    assert_eq!(trial.judge(2)[3].1, Err("tc filter u32 pref 3 at egress on server0 may act on its packets".into()));
}
