//! Why something is in the kernel, in words.

use serde::Serialize;
use sidelane_flow::Reason;

/// A [`Reason`] spelt out, or why a process has no stats file in which to give one.
#[derive(Serialize)]
pub struct Why {
    pub name: String,
    pub cause: String,
    pub remedy: Option<&'static str>,
    /// For `Policy`, the rule or the like that is in the way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

impl From<Reason> for Why {
    fn from(reason: Reason) -> Self {
        Self { name: format!("{reason:?}"), cause: reason.cause().into(), remedy: reason.remedy(), detail: None }
    }
}
