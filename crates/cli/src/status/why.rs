//! Why something is in the kernel, in words.

use serde::Serialize;
use sidelane_flow::Reason;
use sidelane_stats::Stats;

/// A [`Reason`] spelt out, or why a process has no stats file in which to give one.
#[derive(Serialize)]
pub struct Why {
    pub name: String,
    pub cause: String,
    pub remedy: Option<&'static str>,
    /// The options, calls or rules that the process has met. For `Policy`, the one that is in this socket's way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

impl Why {
    /// With what the process itself has added.
    pub fn of(stats: &Stats, reason: Reason) -> Self {
        Self { detail: Some(stats.detail(reason)).filter(|detail| !detail.is_empty()), ..reason.into() }
    }
}

impl From<Reason> for Why {
    fn from(reason: Reason) -> Self {
        Self { name: format!("{reason:?}"), cause: reason.cause().into(), remedy: reason.remedy(), detail: None }
    }
}
