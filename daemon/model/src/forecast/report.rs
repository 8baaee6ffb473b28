//! What a forecast says of one cluster.

use serde::Serialize;

use crate::doctor::SmallPages;
use crate::huge_pages::HugePagesMode;
use crate::policy::{ClusterPolicy, HugePages};
use crate::recording::Crowded;
use crate::{Bytes, ClusterName};

const TRANSPARENT: &str = "host: {hugepages: transparent}\nmemory: {huge_pages: auto}\n";
const POOL: &str = "host: {hugepages: auto}\n";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Forecast {
    pub name: ClusterName,
    pub verdict: Verdict,
    pub reason: String,
    pub remote_share: Option<f64>,
    pub expected_remote_share: Option<f64>,
    /// Of the busy backends with clients on other hosts. `None` if there were none.
    pub away_from_packets_share: Option<f64>,
    pub expected_away_from_packets_share: Option<f64>,
    /// Of the shared segment.
    pub move_bytes: Option<Bytes>,
    /// At the move budget, which all clusters share.
    pub move_seconds: Option<f64>,
    /// The keys that get there, as YAML, where it would help and no policy was given.
    pub policy: Option<String>,
    /// What the figures rest on, and what else might be tried.
    pub notes: Vec<String>,
    /// `None` if it is on huge pages, or that is not known.
    pub huge_pages: Option<SmallPages>,
    #[serde(skip)]
    pub was_busy: bool,
    /// Where placement would help.
    #[serde(skip)]
    pub placement: Option<PlacementGain>,
    /// Where long queries crowd out short ones.
    #[serde(skip)]
    pub crowded: Option<Crowded>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlacementGain {
    pub reason: String,
    pub by_cache: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    WouldHelp,
    NothingToGain,
    #[default]
    Unknown,
}

impl Forecast {
    /// Adds what huge pages would do, which observations do not show. `given` is the policy that was
    /// asked about.
    pub fn add_huge_pages(&mut self, small: SmallPages, given: Option<&ClusterPolicy>) {
        let keys = if small.needs_pool { POOL } else { TRANSPARENT };
        let when = if small.needs_restart { "after one restart" } else { "with no restart" };
        let gain = format!("it could be on huge pages {when}");
        let is_withheld = given.is_some_and(|policy| !gives_huge_pages(policy, &small));
        if small.is_worthwhile && is_withheld {
            let keys = Vec::from_iter(keys.lines()).join("` and `");
            self.notes.push(format!("{gain}; this policy lacks `{keys}`"));
        } else if small.is_worthwhile && self.was_busy {
            self.add_gain(gain);
            if given.is_none() {
                self.policy.get_or_insert_default().push_str(keys);
            }
        }
        self.huge_pages = Some(small);
    }

    /// A gain that does not come from placement.
    pub(super) fn add_gain(&mut self, gain: String) {
        let earlier = std::mem::replace(&mut self.reason, gain);
        match std::mem::replace(&mut self.verdict, Verdict::WouldHelp) {
            Verdict::WouldHelp => self.reason = format!("{earlier}; also, {}", self.reason),
            Verdict::NothingToGain => {
                self.notes.push(format!("placement gains nothing: {earlier}"))
            }
            Verdict::Unknown => {
                self.notes.push(format!("what placement gains is unknown: {earlier}"))
            }
        }
    }
}

fn gives_huge_pages(policy: &ClusterPolicy, small: &SmallPages) -> bool {
    let aligns = policy.host.hugepages == Some(HugePages::Transparent);
    let collapses = policy.memory.huge_pages == HugePagesMode::Auto && !small.needs_pool;
    policy.host.huge_pool().is_some() || (collapses && (aligns || !small.needs_restart))
}
