//! Why a socket is in the kernel.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Declares [`Reason`] from one row per reason: whether it passes by itself, its cause and its remedy.
macro_rules! reasons {
    ($($name:ident $lasting:ident $cause:literal $($remedy:literal)?;)*) => {
        /// Why a socket is in the kernel rather than in a lane.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = concat!("Because ", $cause, ".")] $name,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// What is the matter.
            pub fn cause(self) -> &'static str {
                match self {
                    $(Self::$name => $cause,)*
                }
            }

            /// What the operator can do about it, if anything.
            pub fn remedy(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => None$(.or(Some($remedy)))?,)*
                }
            }

            /// Whether the cause holds for the life of the socket, so that promotion is not tried again.
            pub fn is_lasting(self) -> bool {
                match self {
                    $(Self::$name => reasons!(@ $lasting),)*
                }
            }
        }
    };
    (@ lasting) => { true };
    (@ passing) => { false };
}

reasons! {
    // The process and the host.
    NoPrivilege lasting "no agent is running and this process may not start one"
        "run as root, or have root run `sidelane agent --allow-user NAME`";
    NotAdmitted lasting "the agent does not admit this user" "restart `sidelane agent` with `--allow-user NAME`";
    NoCommand lasting "the `sidelane` command, which runs the agent, was not found"
        "put it beside the preload library or on PATH, or start `sidelane agent`";
    UntrustedAgent lasting "another user's process holds the agent's address" "stop it, and run the agent as root";
    AgentVersion lasting "the running agent is of another release" "restart the agent from this release";
    AgentGone passing "no agent is running that answers this process" "start `sidelane agent`";
    OldKernel lasting "the kernel lacks tcx or AF_XDP" "use Linux 6.6 or later, or RHEL 9.4 or later";
    NoThread lasting "the process may not start the background thread" "raise its limit on processes";
    Sandboxed lasting "the program has installed a seccomp filter, which might kill it for sidelane's system calls"
        "turn the program's sandbox off";
    Filtered lasting "an inherited seccomp filter forbids a system call that sidelane makes"
        "allow it, in a systemd unit by `SystemCallFilter=` or `RestrictAddressFamilies=`";
    FilteredAgent lasting "no agent is running, and a seccomp filter would stop one that this process started"
        "run `sidelane agent` outside the filter";
    InlineCalls lasting "the program makes a system call without the C library, and it cannot be caught"
        "build that code with unwind tables, and turn `MemoryDenyWriteExecute=` off";
    OtherNamespace lasting "the socket is in another network namespace than the agent"
        "start the program inside that namespace";
    LoopbackDown passing "the loopback interface is down, and hand-back needs it" "run `ip link set lo up`";

    // The interface.
    NoInterface passing "there is no usable Ethernet interface" "bring one up, or name one with `--interface`";
    UnknownInterface lasting "a named interface does not exist" "check `--interface` against `ip link`";
    NotEthernet lasting "the route does not leave by an Ethernet interface of its own"
        "use a NIC, veth, VLAN, bond, bridge or macvlan, and not a tunnel or a port of another device";
    InterfaceExcluded lasting "the route leaves by an interface that was not named, or was excluded"
        "see `--interface` and `--exclude-interface`";
    Attaching passing "the interface is being attached" "name it with `--interface` to attach at start-up";
    OtherXdpProgram passing "another agent or AF_XDP socket holds the interface's queues"
        "stop its owner, or use another interface";
    DriverRefused passing "the kernel refused the BPF programs or the AF_XDP sockets"
        "run `sidelane agent` in a terminal to see its error";

    // The path.
    Loopback passing "the peer is on this host, and a pipe cannot serve this socket";
    PlainPeer passing "the peer is on this host, and has not asked for a pipe" "run it under sidelane too, or look at its reason";
    TooManyPipes passing "the process has as many pipes as it may" "raise `ulimit -n` to 4,096";
    FewPiped passing "most of the socket's datagrams come by the kernel, and are read faster there"
        "run its other peers under sidelane too";
    Unpiped passing "the other end has left the pipe" "look at that end's reason";
    NoRoute passing "there is no route to the peer";
    NoNeighbour passing "the next hop's Ethernet address is not resolved yet";
    NotUnicast lasting "the traffic is broadcast, or multicast of a kind that only the kernel serves";
    SharedGroup passing "a socket on this host may be owed a copy of what this one sends to the group"
        "turn `IP_MULTICAST_LOOP` off";
    NotJoined passing "the socket has itself joined no group that it can receive";
    SeveralInterfaces lasting "the socket has peers on several interfaces, and its lane is on one"
        "use a socket for each interface";
    Nat lasting "the flow is NATed";
    Ipsec lasting "an IPsec policy may cover the flow";
    PathChanged passing "a route, neighbour, address or link has changed";
    FirewallChanged passing "the flow's conntrack entry has gone, so the firewall must see it again";
    IcmpError passing "an ICMP error arrived for the flow";
    Unsteerable passing "a packet of the flow was fragmented or came on a queue without a ring";
    BadFrames passing "the flow's frames keep arriving damaged" "check the link and the driver, or use `--mode tc`";
    Asymmetric passing "the peer's packets arrive on another interface than the one that the route leaves by"
        "route both directions over one interface";
    AlwaysAsymmetric lasting "the peer's packets keep arriving on another interface than the one that the route leaves by"
        "route both directions over one interface";
    Loss passing "the flow keeps losing packets";

    // Limits.
    TooManyFlows passing "the interface's steering map is full";
    TooManyLanes passing "the interface has no lane left" "run fewer accelerated processes on it";
    NoDescriptors passing "the limit on open files is reached" "raise it with `ulimit -n`";
    NoMemory passing "memory for frames or buffers could not be had" "raise `ulimit -l` for the agent, or free memory";

    // The socket.
    NotConnected passing "the socket has no established flow";
    Listening lasting "the socket listens: the connections that it accepts are promoted";
    PortExcluded lasting "the flow's ports are not among those allowed" "see `--port` and `--exclude-port`";
    Closing lasting "the connection is closed in one or both directions";
    Quiet passing "the flow has not shown itself chatty" "use `--profile latency` to promote at once";
    Distant passing "the round trip is too long for the bypass to matter" "use `--profile latency` to promote regardless";
    Bulk passing "the flow carries bulk data, which the kernel's offloads move faster" "use `--keep-bulk` to accelerate it regardless";
    Unguarded passing "the connection has bytes that must wait, and its agent would die with the program"
        "run the agent as a service of the host";
    Crowded passing "many threads take short turns on one core, where the kernel is faster"
        "use fewer threads or more cores, or wait for many sockets in one thread";
    InUse passing "another thread is inside the kernel on this socket";
    Forked passing "another process may hold the socket, since a fork or since it was passed"
        "close it in the process that does not use it";
    Passed lasting "the socket was passed to another process" "run that process under sidelane too, and close it here";
    Stdio lasting "the socket is used through stdio" "use `read` and `write`, on a descriptor above 2";
    UnseenUse lasting "the socket is used by calls that do not pass through the C library"
        "have the program use `read`, `write` and epoll for its sockets";
    UnusualCall passing "the program made a call that only the kernel serves" "avoid that call on a busy socket";
    UnusualOption lasting "the socket has an option that only the kernel serves"
        "turn it off in the program's configuration, or for ECN with `sysctl net.ipv4.tcp_ecn=0`";
    HardwareTimestamps lasting "the socket asks for transmit timestamps, or for hardware ones in a form that only the kernel gives"
        "ask for receive timestamps only, without `SOF_TIMESTAMPING_BIND_PHC` and `SOF_TIMESTAMPING_OPT_PKTINFO`";
    UnreadTimestamps passing "the kernel holds unread bytes whose timestamps a lane could not give";
    UrgentData lasting "the connection carries urgent data";
    UnusualEpoll lasting "the socket is in an epoll set that cannot be followed"
        "make the set with the C library's `epoll_create1`, and keep it in one process";
    Exiting lasting "the process is exiting";
    Fault lasting "moving the connection failed" "report this, with the output of `sidelane agent`";
    Queued passing "the flow waits for its turn to be promoted";
    Policy passing "a firewall rule, a shaper or a BPF program of the host may act on the flow's packets"
        "exempt the flow from what `sidelane status` names, or run the agent with `--ignore-policy`";
    SharedPort passing "another socket on the same port has the flow";
    DescriptorTaken lasting "the program has taken the descriptor out of the crate's socket, or has a duplicate of it"
        "borrow it by `with_fd`, or call `accelerate` once it is no longer used";
    LockLimit lasting "the program locks its future memory, and its limit for that leaves no room for sidelane's"
        "raise `ulimit -l` for the program by 256 MiB or more, or grant it `CAP_IPC_LOCK`";
}

impl Reason {
    /// The cause, the `detail` unless it is empty, and the remedy.
    pub fn explain(self, detail: &str) -> String {
        let detail = if detail.is_empty() { String::new() } else { format!(" ({detail})") };
        format!("{}{detail}{}", self.cause(), self.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explain(""))
    }
}

impl std::error::Error for Reason {}
