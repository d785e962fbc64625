//! Splitting and finishing, where no test with Linux reaches: tunnels that need modules, flags, and noise.

use sidelane_stack::{Body, Checksums, Splitter, finish_checksum, parse};

const ETHERNET: [u8; 14] = [2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2, 8, 0];
const ADDRESSES: [u8; 8] = [198, 18, 0, 1, 198, 18, 0, 2];

fn sum(bytes: &[u8]) -> u16 {
    let total: u64 = bytes.iter().enumerate().map(|(at, &byte)| u64::from(byte) << (8 * (1 - at % 2))).sum();
    ((total + 0xfffe) % 0xffff + 1) as u16
}

fn ipv4(protocol: u8, body: &[u8]) -> Vec<u8> {
    let len = (20 + body.len() as u16).to_be_bytes();
    let mut header = [&[0x45, 0, len[0], len[1], 0xff, 0xfe, 0x40, 0, 64, protocol, 0, 0][..], &ADDRESSES].concat();
    let checksum = !sum(&header);
    header[10..12].copy_from_slice(&checksum.to_be_bytes());
    [&header, body].concat()
}

/// A packet with CWR, ACK, PSH and FIN, whose sequence numbers wrap and whose checksum is unfinished.
fn tcp(payload: &[u8]) -> Vec<u8> {
    let pseudo = sum(&[&ADDRESSES[..], &[0, 6], &(20 + payload.len() as u16).to_be_bytes()].concat()).to_be_bytes();
    let header = [0, 7, 0, 8, 0xff, 0xff, 0xff, 0, 0, 0, 0, 1, 0x50, 0x99, 1, 0, pseudo[0], pseudo[1], 0, 0];
    ipv4(6, &[&header, payload].concat())
}

/// The packet in a frame of each kind: bare, IP in IP, GRE with a checksum and a key, and Geneve with an option.
fn frames(packet: &[u8]) -> [Vec<u8>; 4] {
    let length = (8 + 12 + 14 + packet.len() as u16).to_be_bytes();
    let geneve = [9, 9, 0x17, 0xc1, length[0], length[1], 0, 0, 1, 0, 0x65, 0x58, 0, 0, 7, 0, 1, 2, 3, 0];
    let gre = [0xa0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 0, 7];
    [
        packet.to_vec(),
        ipv4(4, packet),
        ipv4(47, &[&gre, packet].concat()),
        ipv4(17, &[&geneve[..], &ETHERNET, packet].concat()),
    ]
    .map(|packet| [&ETHERNET[..], &packet].concat())
}

/// The payload of the segment at the end of `frame`, whose lengths and checksums must be right.
#[track_caller]
fn payload_at(frame: &[u8], ip: usize) -> Vec<u8> {
    let frame = [&ETHERNET, &frame[ip..]].concat();
    let Body::Tcp(segment) = parse(&frame, Checksums::Finished).unwrap().body else { panic!("no segment") };
    segment.payload.to_vec()
}

#[test]
fn pieces_have_their_own_numbers_flags_lengths_and_checksums() {
    let payload: Vec<u8> = (0..1000).map(|number| (number / 3) as u8).collect();
    let (packet, mut splitter) = (tcp(&payload), Splitter::default());
    for frame in frames(&packet) {
        let ip = frame.len() - packet.len();
        assert!(splitter.start(&frame, 333));
        for ((index, chunk), flags) in (0u16..).zip(payload.chunks(333)).zip([0x90, 0x10, 0x10, 0x19]) {
            let piece = splitter.next_frame().unwrap();
            assert_eq!(payload_at(piece, ip), chunk);
            assert_eq!(piece[ip + 24..][..4], 0xffff_ff00u32.wrapping_add(333 * u32::from(index)).to_be_bytes());
            assert_eq!((piece[ip + 33], sum(&piece[14..34])), (flags, 0xffff));
            assert_eq!(piece[16..20], [piece.len() as u16 - 14, index.wrapping_sub(2)].map(u16::to_be_bytes).concat());
            match piece[23] {
                47 => assert_eq!(sum(&piece[34..]), 0xffff),
                17 => assert_eq!(piece[38..42], [piece.len() as u16 - 34, 0].map(u16::to_be_bytes).concat()),
                _ => {}
            }
        }
        assert!(!splitter.has_frame() && splitter.next_frame().is_none());
    }
}

#[test]
fn only_an_unfinished_checksum_is_written() {
    let packet = tcp(b"an odd length");
    for mut frame in frames(&packet) {
        let ip = frame.len() - packet.len();
        finish_checksum(&mut frame, true);
        assert_eq!(payload_at(&frame, ip), b"an odd length");
        *frame.last_mut().unwrap() ^= 1;
        let damaged = frame.clone();
        finish_checksum(&mut frame, true);
        assert_eq!(frame, damaged);
    }
    let [mut from_a_wire, ..] = frames(&packet);
    finish_checksum(&mut from_a_wire, false);
    assert_eq!(from_a_wire[14..], packet);
}

#[test]
fn no_frame_is_a_panic() {
    let (mut random, mut splitter) = (fastrand::Rng::with_seed(1), Splitter::default());
    let ipv6 =
        [&ETHERNET[..12], &[0x86, 0xdd, 0x60, 0, 0, 0, 0, 84, 43], &[1; 33], &[6, 2, 4, 1], &[0x50; 80]].concat();
    let seeds: Vec<_> = frames(&tcp(&[0; 40])).into_iter().chain([ipv6]).collect();
    for _ in 0..100_000 {
        let mut frame = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.u8(..4) {
            let (at, most) = (random.usize(..frame.len()), 255 >> random.u8(..3));
            frame[at] = random.u8(..=most);
        }
        frame.truncate(random.usize(..1000));
        if splitter.start(&frame, random.usize(..50)) {
            while let Some(piece) = splitter.next_frame() {
                assert!(piece.len() <= frame.len());
            }
        }
        finish_checksum(&mut frame, true);
    }
}
