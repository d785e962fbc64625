use std::sync::atomic::AtomicU64;
use std::thread;

use super::*;

fn pipe() -> Pipe {
    Pipe::over(Mapping::plain(SIZE)).unwrap()
}

fn byte(position: u64) -> u8 {
    (position % 251) as u8
}

/// Whenever the way is closed, what was read and what is unread make up exactly what was accepted.
#[test]
#[cfg_attr(miri, ignore = "it moves megabytes")]
fn closing_at_any_moment_loses_and_doubles_nothing() {
    for (round, size) in (0..60u64).zip([1, 100, 70_000, 3 << 20].into_iter().cycle()) {
        let pipe = pipe();
        let write = || {
            let (way, mut head) = (pipe.way(false), 0);
            loop {
                let tail = way.tail();
                (tail == head && way.is_cold(head)).then(|| way.rewind(head));
                let len = size.min(PIPE_BYTES - (head - tail) as usize);
                let bytes = Vec::from_iter((head..).take(len).map(byte));
                let (front, back) = bytes.split_at(len / 3);
                match way.write(head, &[front, back].map(IoSlice::new), len, None) {
                    Ok(_) => head += len as u64,
                    Err(Closed) => return head,
                }
            }
        };
        let read = || {
            let (way, mut tail, mut buffer) = (pipe.way(false), 0, vec![0; size * 2 / 3 + 1]);
            loop {
                let len = way.peek(tail, (way.head().position() - tail) as usize, &mut [IoSliceMut::new(&mut buffer)]);
                if way.consume(tail + len as u64).is_err() {
                    return tail;
                }
                assert!(buffer[..len].iter().copied().eq((tail..).take(len).map(byte)));
                tail += len as u64;
            }
        };
        thread::scope(|scope| {
            let (writer, reader) = (scope.spawn(write), scope.spawn(read));
            while pipe.way(false).tail() < round * size as u64 / 16 {
                thread::yield_now();
            }
            let unread = pipe.way(false).take_unread();
            assert!(unread.into_iter().eq((reader.join().unwrap()..writer.join().unwrap()).map(byte)));
        });
    }
}

#[test]
fn the_bell_is_wanted_once_and_only_when_there_is_enough_room() {
    let pipe = pipe();
    let (way, bytes) = (pipe.way(true), [IoSlice::new(b"ten bytes.")]);
    way.await_bytes();
    assert_eq!([0, 10].map(|head| way.write(head, &bytes, 10, None)), [Ok(true), Ok(false)]);
    way.await_room(15);
    assert_eq!([10, 15, 20].map(|tail| way.consume(tail)), [Ok(false), Ok(true), Ok(false)]);
}

#[test]
fn corked_bytes_are_hidden_from_the_reader_and_not_from_whoever_closes() {
    let pipe = pipe();
    let way = pipe.way(true);
    way.await_bytes();
    assert_eq!((way.write(0, &[IoSlice::new(b"head")], 4, Some(0)), way.head().position()), (Ok(false), 0));
    assert_eq!((way.write(4, &[], 0, None), way.head().position()), (Ok(true), 4));
    assert_eq!((way.write(4, &[IoSlice::new(b"tail")], 4, Some(4)), way.head().position()), (Ok(false), 4));
    assert_eq!(way.take_unread(), b"headtail");
}

#[test]
#[cfg_attr(miri, ignore = "it moves megabytes")]
fn no_word_that_a_peer_writes_leads_outside_the_ring() {
    let (pipe, mut buffer) = (pipe(), vec![0; PIPE_BYTES + 1]);
    let way = pipe.way(true);
    let words: [&AtomicU64; 3] = [&way.writer.head, way.origin, &way.reader.tail];
    for value in [u64::MAX, u64::MAX << SHIFT, 1, (PIPE_BYTES as u64 + 1) << SHIFT] {
        for word in words {
            word.store(value, Relaxed);
            assert!(way.peek(7, usize::MAX, &mut [IoSliceMut::new(&mut buffer)]) <= PIPE_BYTES);
            let _ = way.write(7, &[IoSlice::new(&buffer)], PIPE_BYTES, None);
            assert!(way.take_unread().len() <= PIPE_BYTES);
        }
    }
}

/// Sends a datagram of `len` bytes that are all its `class`.
fn send(outbox: &mut Outbox, way: Way<'_>, latch: &Latch, class: u8, len: u16) -> bool {
    let has_room = outbox.has_room(way);
    has_room.then(|| outbox.stage(way, latch, class, &[IoSlice::new(&vec![class; len.into()])], len));
    has_room && outbox.publish(way).is_ok()
}

#[test]
fn datagrams_fill_the_readers_buffer_and_outlast_a_close() {
    let (pipe, latch, mut outbox, mut inbox) = (pipe(), Latch::plain(), Outbox::default(), Inbox::default());
    let (way, lens) = (pipe.way(false), [0, 1, 9, 5000]);
    for round in 0..3 {
        inbox.show(way, 4000);
        assert!(lens.into_iter().all(|len| send(&mut outbox, way, &latch, round, len)));
        assert!(!send(&mut outbox, way, &latch, round, 1));
        (round == 2).then(|| way.close());
        let mut last: Option<Header> = None;
        for len in lens {
            let (header, mut buffer) = (inbox.next(way, way.head()).unwrap(), vec![9; len.into()]);
            inbox.take(way, &header, &mut buffer);
            assert_eq!((header.len, header.class, buffer), (len.into(), round, vec![round; len.into()]));
            assert!(last.replace(header).is_none_or(|last| last.precedes(&header)));
        }
        assert!(inbox.next(way, way.head()).is_none());
    }
    inbox.show(way, 4000);
    assert!(!send(&mut outbox, way, &latch, 0, 1) && inbox.next(way, way.head()).is_none());
}
