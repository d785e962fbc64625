//! Frames through the public interface, against a plain reading of the RFCs.

use std::io::IoSlice;

use sidelane_flow::{Flow, Options, Path, Protocol, Snapshot, Time};
use sidelane_stack::{Body, Checksums, Connection, Datagrams, Expected, MAX_FRAME, Malformed, Wire, parse, udp_packet};

const PATH: Path = Path { interface: 2, source: [2, 0, 0, 0, 0, 1], next_hop: [2, 0, 0, 0, 0, 2], mtu: 1500 };

/// Holds the last frame.
struct Last(Vec<u8>);

impl Wire for Last {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.0 = vec![0xa5; len];
        fill(&mut self.0);
        true
    }
}

fn flows(protocol: Protocol) -> [Flow; 2] {
    [["198.18.0.1:4000", "198.18.0.2:53"], ["[fd00:18::1]:4000", "[fd00:18::2]:53"]]
        .map(|[local, remote]| Flow::new(protocol, local.parse().unwrap(), remote.parse().unwrap()))
}

fn datagram(flow: Flow, parts: &[&[u8]]) -> Vec<u8> {
    let (mut wire, parts) = (Last(Vec::new()), parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>());
    let options = Options { traffic_class: 0xb9, hop_limit: 9, ..Options::default() };
    assert!(Datagrams::new(flow, &PATH, &options).send(&parts, &mut wire));
    wire.0
}

fn adopt(flow: Flow) -> Connection {
    let snapshot = Snapshot { snd_wnd: 9000, rcv_wnd: 9000, mss: 1400, timestamp: Some(1), ..Snapshot::default() };
    Connection::adopt(flow, &PATH, &snapshot, &Options::default(), Time(0)).unwrap()
}

fn segment(flow: Flow, payload: &[u8]) -> Vec<u8> {
    let mut wire = Last(Vec::new());
    adopt(flow).send(&[IoSlice::new(payload)], false, Time(0), &mut wire);
    wire.0
}

fn sum(bytes: &[u8]) -> u16 {
    let total: u64 = bytes.iter().enumerate().map(|(at, &byte)| u64::from(byte) << (8 * (1 - at % 2))).sum();
    ((total + 0xfffe) % 0xffff + 1) as u16
}

/// Where the transport header starts, and its pseudo-header.
fn pseudo_header(frame: &[u8]) -> (usize, Vec<u8>) {
    let (start, addresses, protocol) = if frame[12] == 8 { (34, 26..34, 23) } else { (54, 22..54, 20) };
    (start, [&frame[addresses], &[0, frame[protocol]], &((frame.len() - start) as u16).to_be_bytes()].concat())
}

fn set(frame: &mut [u8], at: usize, value: u16) {
    frame[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Sets the IP length, and the IPv4 checksum, to suit the frame.
fn seal(frame: &mut [u8]) {
    if frame[12] != 8 {
        return set(frame, 18, frame.len() as u16 - 54);
    }
    set(frame, 16, frame.len() as u16 - 14);
    set(frame, 24, 0);
    let end = frame.len().min(14 + usize::from(frame[14] & 15) * 4);
    set(frame, 24, !sum(&frame[14..end]));
}

/// An ICMP message of type `kind` that quotes the headers of `sent`.
fn icmp(sent: &[u8], kind: u8) -> Vec<u8> {
    let (start, _) = pseudo_header(sent);
    let mut frame = [&sent[..start], &[kind, 0, 0, 0, 0, 0, 0, 0], &sent[14..start + 8]].concat();
    if start == 34 {
        frame[23] = 1;
    } else {
        frame[20] = 58;
    }
    seal(&mut frame);
    let pseudo = if start == 34 { Vec::new() } else { pseudo_header(&frame).1 };
    let checksum = !sum(&[&pseudo, &frame[start..]].concat());
    set(&mut frame, start + 2, checksum);
    frame
}

fn payload(frame: &[u8], checksums: Checksums) -> Result<&[u8], Malformed> {
    parse(frame, checksums).map(|packet| match packet.body {
        Body::Tcp(segment) => segment.payload,
        Body::Udp(payload) => payload,
        Body::IcmpError => panic!("taken for an ICMP error"),
    })
}

#[test]
fn datagrams_are_laid_out_as_the_rfcs_say() {
    let [v4, v6] = flows(Protocol::Udp).map(|flow| datagram(flow, &[b"hi"]));
    assert_eq!(v4[..24], [2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 8, 0, 0x45, 0xb9, 0, 30, 0, 1, 0x40, 0, 9, 17]);
    assert_eq!(v4[26..40], [198, 18, 0, 1, 198, 18, 0, 2, 0x0f, 0xa0, 0, 53, 0, 10]);
    assert_eq!(sum(&v4[14..34]), 0xffff);
    assert_eq!(v6[12..26], [0x86, 0xdd, 0x6b, 0x90, 0, 0, 0, 10, 17, 9, 0xfd, 0, 0, 0x18]);
}

#[test]
fn what_is_sent_has_right_checksums_and_parses_back_without_its_padding() {
    let data: Vec<u8> = (0..1300u32).map(|at| (at * at / 7) as u8).collect();
    for (len, version) in (1..200).chain([1300]).flat_map(|len| [(len, 0), (len, 1)]) {
        let (udp, tcp, data) = (flows(Protocol::Udp)[version], flows(Protocol::Tcp)[version], &data[..len]);
        let parts = [&data[..len / 3], &[], &data[len / 3..len / 2], &data[len / 2..]];
        for (flow, frame) in [(udp, datagram(udp, &parts)), (tcp, segment(tcp, data))] {
            let (start, pseudo) = pseudo_header(&frame);
            assert_eq!(sum(&[&pseudo, &frame[start..]].concat()), 0xffff);
            let padded = [&frame[..], &[9; 7]].concat();
            let packet = parse(&padded, Checksums::Finished).unwrap();
            assert_eq!((packet.flow, packet.ip), (flow.reversed(), &frame[14..]));
            assert_eq!(payload(&padded, Checksums::Finished), Ok(data));
        }
    }
}

#[test]
fn an_unfinished_checksum_passes_only_where_it_is_expected() {
    let udp = flows(Protocol::Udp).map(|flow| (datagram(flow, &[b"data"]), 6));
    for (mut frame, field) in udp.into_iter().chain(flows(Protocol::Tcp).map(|flow| (segment(flow, b"data"), 16))) {
        let (start, pseudo) = pseudo_header(&frame);
        assert_eq!(payload(&frame, Checksums::MaybeUnfinished), Ok(&b"data"[..]));
        set(&mut frame, start + field, sum(&pseudo));
        assert_eq!(payload(&frame, Checksums::MaybeUnfinished), Ok(&b"data"[..]));
        assert_eq!(payload(&frame, Checksums::Finished), Err(Malformed::Checksum));
        frame[start + field] ^= 1;
        assert_eq!(payload(&frame, Checksums::MaybeUnfinished), Err(Malformed::Checksum));
    }
}

#[test]
fn a_udp_checksum_of_zero_is_never_sent_and_only_ipv4_may_receive_it() {
    for (flow, expected) in flows(Protocol::Udp).into_iter().zip([Ok(2), Err(Malformed::Checksum)]) {
        let zeros = datagram(flow, &[&[0, 0]]);
        let field = pseudo_header(&zeros).0 + 6;
        let mut frame = datagram(flow, &[&zeros[field..field + 2]]);
        assert_eq!(frame[field..field + 2], [0xff, 0xff]);
        set(&mut frame, field, 0);
        assert_eq!(payload(&frame, Checksums::Finished).map(<[u8]>::len), expected);
    }
}

#[test]
fn a_datagram_must_fit_the_path_and_the_frame() {
    let [v4, v6] = flows(Protocol::Udp);
    for (flow, mtu, max) in [(v4, 1500, 1472), (v6, 1500, 1452), (v4, 9000, MAX_FRAME - 42)] {
        let mut datagrams = Datagrams::new(flow, &Path { mtu, ..PATH }, &Options::default());
        assert_eq!(datagrams.max_payload(), max);
        let sent = [0, max, max + 1].map(|len| datagrams.send(&[IoSlice::new(&vec![0; len])], &mut Last(Vec::new())));
        assert_eq!(sent, [true, true, false]);
    }
}

#[test]
fn a_rebuilt_packet_comes_from_the_peer() {
    for (flow, longest) in flows(Protocol::Udp).into_iter().zip([65_507, 65_527]) {
        for len in [0, 33, longest] {
            let frame = [&datagram(flow, &[])[..14], &udp_packet(flow, 0, &vec![7; len])].concat();
            assert_eq!(parse(&frame, Checksums::Finished).unwrap().flow, flow);
            assert_eq!(payload(&frame, Checksums::Finished), Ok(&vec![7; len][..]));
        }
    }
}

#[test]
fn ipv4_options_are_skipped_and_damage_fragments_and_mapped_addresses_refused() {
    let [v4, mut v6] = flows(Protocol::Udp).map(|flow| datagram(flow, &[b"data"]));
    let mut with_options = [&v4[..14], &[0x46], &v4[15..34], &[1; 4], &v4[34..]].concat();
    seal(&mut with_options);
    assert_eq!(payload(&with_options, Checksums::Finished), Ok(&b"data"[..]));
    with_options[35] = 0;
    assert_eq!(payload(&with_options, Checksums::Finished), Err(Malformed::Checksum));
    for fragment in [0x2000, 0x0001] {
        let mut frame = v4.clone();
        set(&mut frame, 20, fragment);
        seal(&mut frame);
        assert_eq!(payload(&frame, Checksums::Finished), Err(Malformed::Fragment));
    }
    v6[22..34].copy_from_slice(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff]);
    assert_eq!(payload(&v6, Checksums::Finished), Err(Malformed::Unsupported));
}

#[test]
fn an_icmp_error_names_the_flow_that_we_sent_on() {
    for (version, error, echo) in [(0, 3, 8), (1, 2, 128)] {
        let (udp, tcp) = (flows(Protocol::Udp)[version], flows(Protocol::Tcp)[version]);
        for (flow, sent) in [(udp, datagram(udp, &[b"data"])), (tcp, segment(tcp, b"data"))] {
            let mut frame = icmp(&sent, error);
            let packet = parse(&frame, Checksums::Finished).unwrap();
            assert!(matches!(packet.body, Body::IcmpError) && packet.flow == flow);
            *frame.last_mut().unwrap() ^= 1;
            assert_eq!(payload(&frame, Checksums::Finished), Err(Malformed::Checksum));
            assert_eq!(payload(&icmp(&sent, echo), Checksums::Finished), Err(Malformed::Unsupported));
        }
    }
}

#[test]
fn no_frame_panics_and_no_truncated_one_passes() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut segments = 0;
    for (version, error) in [(0, 3), (1, 1)] {
        let tcp = segment(flows(Protocol::Tcp)[version], &[1, 5, 10, 1, 8, 10, 0, 3].repeat(6));
        let udp = datagram(flows(Protocol::Udp)[version], &[b"data"]);
        for (original, field) in [(icmp(&tcp, error), 2), (tcp, 16), (udp, 6)] {
            assert!((0..original.len()).all(|len| parse(&original[..len], Checksums::Finished).is_err()));
            let mut connection = adopt(flows(Protocol::Tcp)[version].reversed());
            for round in 0..20_000 {
                let mut frame = original.clone();
                let start = pseudo_header(&frame).0;
                for _ in 0..1 << random.u8(..7) {
                    frame[random.usize(14..original.len())] = random.u8(..) >> random.u8(..8);
                }
                frame.truncate(random.usize(start + field + 2..2 * original.len()));
                // With the checksums mended, the damage reaches the code behind them.
                if round % 4 > 0 {
                    seal(&mut frame);
                    set(&mut frame, start + field, 0);
                    let pseudo = if (version, field) == (0, 2) { Vec::new() } else { pseudo_header(&frame).1 };
                    let checksum = !sum(&[&pseudo, &frame[start..]].concat());
                    set(&mut frame, start + field, checksum);
                }
                if let Ok(Body::Tcp(segment)) = parse(&frame, Checksums::Finished).map(|packet| packet.body) {
                    connection.input(&segment, Time(round << 20), &mut Last(Vec::new()));
                    segments += 1;
                }
            }
        }
    }
    assert!(segments > 5000, "only {segments} segments got through");
}

#[test]
fn an_expected_frame_is_taken_as_parse_takes_it_and_a_changed_one_never_otherwise() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut taken, mut refused) = (0, 0);
    for round in 0..60_000 {
        let protocol = [Protocol::Tcp, Protocol::Udp][random.usize(..2)];
        let checksums = [Checksums::Finished, Checksums::MaybeUnfinished][random.usize(..2)];
        let (sent, data) = (flows(protocol)[random.usize(..2)], vec![random.u8(..); random.usize(1..150)]);
        let mut frame = if protocol == Protocol::Tcp { segment(sent, &data) } else { datagram(sent, &[&data]) };
        let (start, _) = pseudo_header(&frame);
        let is_changed = round % 8 != 0;
        if is_changed {
            let at = random.usize(13..frame.len().min(start + 40));
            frame[at] ^= 1 << random.u8(..8);
            // Mostly the checksums are made right again, so that the change must be noticed by itself.
            if random.u8(..4) > 0 {
                let field = start + if protocol == Protocol::Tcp { 16 } else { 6 };
                let pseudo = pseudo_header(&frame).1;
                set(&mut frame, field, 0);
                let choices = [!sum(&[&pseudo, &frame[start..]].concat()), sum(&pseudo), 0];
                set(&mut frame, field, choices[random.usize(..3)]);
                if start == 34 {
                    set(&mut frame, 24, 0);
                    let checksum = !sum(&frame[14..34]);
                    set(&mut frame, 24, checksum);
                }
            }
            frame.resize(frame.len() + 2 - random.usize(..4), 0);
        }
        let is_verified = random.u8(..8) == 0;
        let expected = Expected::new(&sent.reversed(), checksums);
        let body = match protocol {
            Protocol::Tcp => expected.segment(&frame, is_verified).map(Body::Tcp),
            Protocol::Udp => expected.datagram(&frame, is_verified).map(Body::Udp),
        };
        let Some(body) = body else {
            assert!(is_changed, "a sound frame was refused: {frame:02x?}");
            refused += 1;
            continue;
        };
        let parsed = parse(&frame, checksums.unless_verified(is_verified)).map(|packet| (packet.flow, packet.body));
        assert_eq!(parsed, Ok((sent.reversed(), body)), "{frame:02x?}");
        taken += u32::from(is_changed);
    }
    assert!(taken > 3000 && refused > 3000, "{taken} changed frames were taken, and {refused} refused");
}
