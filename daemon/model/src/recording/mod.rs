//! Observations in a file: a header, a frame for each second, and an end, each a line of JSON.
//!
//! Within a version, fields are only ever added.

mod nameless;
mod plausible;
mod survey;

use std::collections::BTreeMap;
use std::io::{self, BufRead, Read};

use serde::{Deserialize, Serialize};

pub use self::nameless::Aliases;
pub use self::survey::{Apart, Crowded, Holding, Page, Survey, Topic};
use crate::ClusterName;
use crate::observation::Observation;
use crate::placement::decide::{Desired, SteeringPolicy};
use crate::policy::{Facts, Policy};

pub const VERSION: u32 = 1;
const FORMAT: &str = "numasteer recording";
pub const LONGEST_LINE: u64 = 32 << 20;
/// Two days of seconds, which leaves a day's recording room for those in which the policy changed.
pub const MOST_FRAMES: u64 = 2 * 86_400;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    format: String,
    version: u32,
    /// The numasteer that made it.
    pub release: String,
    /// What a policy's conditions are judged against.
    pub facts: Facts,
    pub has_names: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub observation: Observation,
    /// The one in force.
    pub policy: SteeringPolicy,
    /// What the daemon made of them.
    pub decisions: Vec<Decided>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decided {
    pub cluster: ClusterName,
    pub action: String,
    pub reason: String,
}

/// Every line after the header.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Frame(Box<Frame>),
    /// Tells a whole file from one that was cut at a line's end.
    End {
        frames: u64,
    },
}

pub type Surveys = BTreeMap<ClusterName, Survey>;

/// A [`Line`] with the surveys that a frame may have beside it, which older readers pass over.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "only one line is held at a time")]
enum SurveyedLine {
    Frame {
        observation: Observation,
        policy: SteeringPolicy,
        decisions: Vec<Decided>,
        #[serde(default, skip_serializing_if = "Surveys::is_empty")]
        surveys: Surveys,
    },
    End {
        frames: u64,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum RecordingError {
    #[error("not a recording that `numasteerctl record` made")]
    NotARecording,
    #[error("a recording of format {0}, from a newer numasteer; this one reads up to {VERSION}")]
    Newer(u64),
    #[error("the recording is cut short after {frames} observations")]
    CutShort { frames: u64 },
    #[error("the recording is damaged at observation {frame}: {why}")]
    Damaged { frame: u64, why: String },
    #[error("the recording is too large: observation {frame} has over {} MiB", LONGEST_LINE >> 20)]
    FrameTooLarge { frame: u64 },
    #[error("the recording is too large: it has over {MOST_FRAMES} observations")]
    TooManyFrames,
}

/// Gives the frames one at a time, each fit to be decided on.
pub struct Reader<R> {
    pub header: Header,
    lines: R,
    frames: u64,
    last_at: std::time::Duration,
}

impl Header {
    pub fn new(release: &str, facts: Facts, has_names: bool) -> Self {
        Self { format: FORMAT.into(), version: VERSION, release: release.into(), facts, has_names }
    }
}

impl Frame {
    pub fn into_line(self, surveys: Surveys) -> impl Serialize {
        let Self { observation, policy, decisions } = self;
        SurveyedLine::Frame { observation, policy, decisions, surveys }
    }
}

/// A policy without `clusters` is for each of them. Whatever its `engine` says, they were running.
pub fn policy_for(policy: &Policy, observation: &Observation) -> SteeringPolicy {
    let of =
        |name| Some((name, if policy.has_clusters { policy.of(name)? } else { &policy.defaults }));
    SteeringPolicy::new(&policy.defaults, observation.clusters.keys().filter_map(of))
}

impl Decided {
    pub fn all_in(desired: &Desired) -> Vec<Self> {
        let of_cluster = desired.clusters.iter().flat_map(|(cluster, desired)| {
            desired.iter().flat_map(|it| &it.changes).map(|change| Self {
                cluster: cluster.clone(),
                action: change.action.to_string(),
                reason: change.reason.to_string(),
            })
        });
        of_cluster.collect()
    }
}

impl<R: BufRead> Reader<R> {
    pub fn open(mut lines: R) -> Result<Self, RecordingError> {
        const LONGEST_HEADER: u64 = 64 << 10;
        let line = read_line(&mut lines, LONGEST_HEADER).unwrap_or_default();
        let header: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
        match header["version"].as_u64().filter(|_| header["format"] == FORMAT) {
            Some(version) if version > VERSION.into() => Err(RecordingError::Newer(version)),
            version => match version.and(serde_json::from_value(header).ok()) {
                Some(header) => Ok(Self { header, lines, frames: 0, last_at: Default::default() }),
                None => Err(RecordingError::NotARecording),
            },
        }
    }

    pub fn source(&self) -> &R {
        &self.lines
    }

    /// `None` at the end.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, RecordingError> {
        Ok(self.next_surveyed()?.map(|(frame, _)| frame))
    }

    pub fn next_surveyed(&mut self) -> Result<Option<(Frame, Surveys)>, RecordingError> {
        let (frames, frame) = (self.frames, self.frames + 1);
        let damaged =
            |why: &dyn std::fmt::Display| RecordingError::Damaged { frame, why: why.to_string() };
        let unreadable = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => RecordingError::CutShort { frames },
            _ => damaged(&error),
        };
        let line = read_line(&mut self.lines, LONGEST_LINE).map_err(unreadable)?;
        if !line.ends_with(b"\n") {
            return Err(match line.len() as u64 {
                LONGEST_LINE => RecordingError::FrameTooLarge { frame },
                _ => RecordingError::CutShort { frames },
            });
        }
        match serde_json::from_slice(&line).map_err(|why| damaged(&why))? {
            // Reading on to the very end has a compressed file's checksum tested.
            SurveyedLine::End { frames: count } => {
                match self.lines.fill_buf().map_err(unreadable)? {
                    [] if count == frames => Ok(None),
                    _ => Err(damaged(&"it does not end where it says")),
                }
            }
            SurveyedLine::Frame { .. } if frame > MOST_FRAMES => Err(RecordingError::TooManyFrames),
            SurveyedLine::Frame { observation, policy, decisions, surveys } => {
                let next = Frame { observation, policy, decisions };
                plausible::check(&next.observation, &next.policy, self.last_at)
                    .map_err(|why| damaged(&why))?;
                (self.frames, self.last_at) = (frame, next.observation.at);
                Ok(Some((next, surveys)))
            }
        }
    }
}

fn read_line(lines: &mut impl BufRead, longest: u64) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    lines.take(longest).read_until(b'\n', &mut line)?;
    Ok(line)
}
