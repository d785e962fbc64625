//! What a plan came to, and the forms in which it is given out.

mod charts;
mod figures;
mod log;
mod table;

use std::fs;
use std::path::Path;

pub(crate) use figures::Sample;
pub use figures::{Report, Row};

use crate::{Error, Step};

/// Writes the JSON, the HdrHistogram log and the charts into `folder`.
pub fn save(report: &Report, folder: &Path) -> Result<(), Error> {
    fs::create_dir_all(folder).step(format!("make {}", folder.display()))?;
    let log = log::write(&report.samples).step("encode the histograms")?;
    let mut files = vec![("results.json".to_owned(), report.json()), ("latency.hlog".to_owned(), log)];
    files.extend(charts::draw(report).map_err(|error| Error::Said(format!("cannot draw a chart: {error}")))?);
    files.into_iter().try_for_each(|(name, content)| {
        let path = folder.join(name);
        fs::write(&path, content).step(format!("write {}", path.display()))
    })
}

#[cfg(test)]
mod tests;
