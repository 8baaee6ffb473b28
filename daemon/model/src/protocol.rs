//! The control protocol between `numasteerctl` and `numasteerd`.
//!
//! A connection carries one request and one reply, each a line of JSON with a `version`.
//! Within a version, fields and commands are only ever added.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ClusterName;
use crate::placement::Backends;
use crate::policy::Rule;
use crate::recording::{Frame, Topic};
use crate::status::Decision;
use crate::trial::Step;

pub const VERSION: u32 = 1;
pub const MAX_REQUEST_BYTES: usize = 64 * 1024;

/// Each variant names the type of its reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// [`Status`](crate::status::Status)
    Status,
    /// [`History`]
    History,
    /// [`Done`]. `key` is dotted and `value` is YAML.
    Set { key: String, value: String },
    /// [`Done`]. Drops the overrides at and under `key`, or every override and pin.
    Reset { key: Option<String> },
    /// [`Done`]
    Pin { rule: Rule },
    /// [`Done`]. Drops the pin with these names, or every pin.
    Unpin { backends: Option<Backends> },
    /// [`Done`]
    Pause,
    /// [`Done`]
    Resume,
    /// [`Done`]
    Reload,
    /// [`Done`]
    Engine { action: EngineAction },
    /// [`Applied`]. `source`, an absolute path or a shipped name, becomes the running policy.
    Apply { source: String },
    /// The host's report of the rollback. The daemon then leaves the host alone until `Apply`
    /// or `Reload`.
    Rollback,
    /// [`Frames`]. The daemon keeps its last few observations for as long as somebody asks.
    Observations { from: Option<u64> },
    /// [`Survey`](crate::recording::Survey)
    Survey { topic: Topic },
    /// Each step names the type of its reply.
    Trial(Step),
}

/// A request as it is sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    #[serde(flatten)]
    pub request: Request,
    /// Without one, a request is about all clusters, or the only one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
}

impl From<Request> for Envelope {
    fn from(request: Request) -> Self {
        Self { request, cluster: None }
    }
}

impl Envelope {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        encode(self)
    }

    pub fn decode(line: &[u8]) -> Result<Self, Refusal> {
        decode(line, RefusalKind::BadInput)
    }
}

impl Request {
    /// Whether a peer that may only read can ask this.
    pub fn only_reads(&self) -> bool {
        matches!(
            self,
            Self::Status | Self::History | Self::Observations { .. } | Self::Survey { .. }
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EngineAction {
    Start,
    Stop,
    Restart,
}

/// The observations from the one asked for, as far as the daemon still has them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frames {
    pub frames: Vec<Frame>,
    /// The number to ask for next.
    pub next: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The oldest first.
    pub decisions: Vec<Decision>,
}

/// The reply to a change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Done {
    pub message: String,
    /// What could not be done, or has yet to take effect.
    pub notes: Vec<String>,
    /// Policy keys that wait for `engine restart`.
    pub pending_restart: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Applied<R> {
    /// The host's report of the apply; `None` from a daemon that leaves the host alone.
    pub report: Option<R>,
    /// Applying this puts the earlier policy back.
    pub previous_source: String,
    /// Whether the host had been rolled back, so that putting it back also takes a `Rollback`.
    pub was_rolled_back: bool,
    /// Policy keys that wait for `engine restart`.
    pub pending_restart: Vec<String>,
}

/// Why the daemon did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    /// A malformed request, or one that would make the policy bad. Nothing changed.
    BadInput,
    Denied,
    Busy,
    /// The two sides speak different versions.
    Version,
    #[serde(other)]
    Failed,
}

impl RefusalKind {
    pub fn because(self, why: impl fmt::Display) -> Refusal {
        Refusal { kind: self, message: format!("{why:#}") }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T> {
    Ok(T),
    Error(Refusal),
}

pub fn encode_reply<T: Serialize>(reply: Result<T, Refusal>) -> serde_json::Result<Vec<u8>> {
    encode(&reply.map_or_else(Reply::Error, Reply::Ok))
}

pub fn decode_reply<T: DeserializeOwned>(line: &[u8]) -> Result<T, Refusal> {
    match decode(line, RefusalKind::Failed)? {
        Reply::Ok(content) => Ok(content),
        Reply::Error(refusal) => Err(refusal),
    }
}

fn encode(body: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        body: T,
    }
    let mut line = serde_json::to_vec(&Versioned { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}

fn decode<T: DeserializeOwned>(line: &[u8], if_malformed: RefusalKind) -> Result<T, Refusal> {
    let malformed = |why: &dyn fmt::Display| if_malformed.because(format!("bad message: {why}"));
    let mut fields: serde_json::Map<_, _> =
        serde_json::from_slice(line).map_err(|error| malformed(&error))?;
    let version = fields.remove("version").ok_or_else(|| malformed(&"it has no version"))?;
    if version != VERSION {
        return Err(RefusalKind::Version.because(format!(
            "control protocol {version} met protocol {VERSION}: \
             use numasteerctl and numasteerd of one release"
        )));
    }
    serde_json::from_value(fields.into()).map_err(|error| malformed(&error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_requests_keep_their_spelling() {
        let line = br#"{"version":1,"command":"set","key":"pools.reserve","value":"1"}"#;
        let request =
            Envelope::from(Request::Set { key: "pools.reserve".into(), value: "1".into() });
        assert_eq!(Envelope::decode(line), Ok(request.clone()));
        assert_eq!(request.encode().unwrap().trim_ascii_end(), line);
    }

    #[test]
    fn other_versions_and_nonsense_are_refused() {
        let kind = |line: &[u8]| Envelope::decode(line).unwrap_err().kind;
        assert_eq!(kind(br#"{"version":2,"command":"status"}"#), RefusalKind::Version);
        for line in [&br#"{"command":"status"}"#[..], br#"{"version":1,"command":"x"}"#, b"\xff"] {
            assert_eq!(kind(line), RefusalKind::BadInput);
        }
    }

    #[test]
    fn replies_come_back_whole() {
        let mut status = crate::status::Status::default();
        status.first_mut().remote_share = Some(0.25);
        assert_eq!(serde_json::to_value(&status).unwrap()["remote_share"], 0.25);
        assert_eq!(decode_reply(&encode_reply(Ok(&status)).unwrap()), Ok(status));
        let refusal = RefusalKind::Denied.because("no");
        let line = encode_reply::<Done>(Err(refusal.clone())).unwrap();
        assert_eq!(decode_reply::<Done>(&line), Err(refusal));
    }
}
