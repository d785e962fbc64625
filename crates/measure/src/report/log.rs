//! The samples as an HdrHistogram interval log: one interval for each burst, tagged `PROTOCOL-SIZE-LEVEL`.

use std::io;
use std::time::SystemTime;

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::Sample;

pub(super) fn write(samples: &[Sample]) -> io::Result<String> {
    let origin = samples.first().map_or_else(SystemTime::now, |sample| sample.started);
    let (mut text, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("Half round trips in nanoseconds")
        .with_start_time(origin)
        .with_base_time(origin)
        .begin_log_with(&mut text, &mut serializer)?;
    for Sample { turn, burst, started, tally, .. } in samples {
        let tag = format!("{}-{}-{}", turn.protocol, burst.size, turn.level);
        let offset = started.duration_since(origin).unwrap_or_default();
        log.write_histogram(&tally.latencies.0, offset, burst.duration, Tag::new(&tag)).map_err(io::Error::other)?;
    }
    String::from_utf8(text).map_err(io::Error::other)
}
