//! From what each policy would do to one cluster, to what can be said of it.

use super::play::{Outlook, Remedy};
use super::seen::Seen;
use super::{Forecast, Verdict};
use crate::Bytes;
use crate::status::Shape;
use crate::tunables::TUNABLES;

const ADAPTIVE: &str = "placement: {strategy: adaptive}\n";
const BY_CACHE: &str = "pools: {by: cache}\n";

pub(super) fn judge(seen: &Seen, outlooks: &[Outlook]) -> Forecast {
    let (least, busy) = (TUNABLES.forecast.busy, seen.busy);
    match outlooks.first() {
        None => Forecast::unknown("the server was idle; ask again under its usual load".into()),
        Some(_) if busy < least => {
            Forecast::unknown(format!("it was seen at work for {busy} s, and it takes {least}"))
        }
        Some(first) => placement(seen, first, outlooks),
    }
}

fn placement(seen: &Seen, first: &Outlook, outlooks: &[Outlook]) -> Forecast {
    let remote_share = seen.remote_share();
    if let Some(why) = first.outcome.obstacle.clone() {
        return Forecast { remote_share, ..Forecast::unknown(why) };
    }
    // Which tenants could have a cache to themselves is known only from samples too.
    let Some(now) = remote_share.filter(|_| seen.is_sampled() || outlooks.len() == 1) else {
        return Forecast { remote_share, ..Forecast::unknown(why_unsampled(seen)) };
    };
    let gain = |it: &Outlook| now - seen.share(it.remote).unwrap_or(now);
    let least = TUNABLES.forecast.gain;
    let by_cache = outlooks.iter().find(|it| {
        it.outcome.keeps_caches_apart && !seen.is_steered_by_cache && gain(it) > gain(first) - least
    });
    let best = by_cache.unwrap_or(first);
    let (outcome, is_given) = (best.outcome, matches!(best.remedy, Remedy::Given(_)));
    let mut forecast = Forecast {
        verdict: Verdict::WouldHelp,
        reason: outcome.reason.clone(),
        remote_share,
        expected_remote_share: seen.share(best.remote),
        move_bytes: Some(outcome.moving),
        move_seconds: Some(outcome.move_seconds),
        notes: outcome.limitations.clone(),
        ..Forecast::default()
    };
    if by_cache.is_some() || gain(best) >= least {
        let keys = [ADAPTIVE, if by_cache.is_some() { BY_CACHE } else { "" }];
        forecast.policy = (!is_given).then(|| keys.concat());
        forecast.qualify(seen, best);
        return forecast;
    }
    forecast.verdict = Verdict::NothingToGain;
    if seen.has_one_node {
        forecast.reason = "this machine has one node, so no access is remote".into();
    } else if now < least {
        forecast.reason = "nearly all accesses are local already".into();
    } else if outcome.moving > Bytes::ZERO {
        forecast.reason = "moving pages would not make fewer accesses remote".into();
    }
    if !is_given {
        forecast.leave_alone(seen, best);
    }
    forecast
}

fn why_unsampled(Seen { samples, touches, .. }: &Seen) -> String {
    match (samples, touches) {
        (_, 0) => "the server works, but none of its accesses could be sampled".into(),
        (0, _) => {
            "its buffers cannot be told from the rest of the segment without SQL access".into()
        }
        _ => format!(
            "only {samples} buffer accesses were sampled, and it takes {}; watch for longer",
            TUNABLES.forecast.samples
        ),
    }
}

impl Forecast {
    fn unknown(reason: String) -> Self {
        Self { reason, ..Self::default() }
    }

    /// Says what a gain depends on.
    fn qualify(&mut self, seen: &Seen, Outlook { outcome, .. }: &Outlook) {
        let mut note = |holds: bool, note: &str| self.notes.extend(holds.then(|| note.to_owned()));
        note(
            outcome.keeps_caches_apart,
            "fewer lines would pass between caches, which the remote share does not show",
        );
        note(
            outcome.stranded > TUNABLES.forecast.stranded,
            "pages hold buffers of several tenants, and each goes to its majority; \
             engine.prewarm loads tenants apart",
        );
        note(
            outcome.shape == Shape::Partitioned && seen.survey.is_none() && !seen.has_one_node,
            "what its pages hold is not known; if tenants share huge pages, more stays remote",
        );
        if !outcome.standby_nodes.is_empty() {
            note(!seen.mostly_reads(), "it writes a good deal, and only readers can use a standby");
            self.reason = format!(
                "a standby would take node {}, if the readers there connect to it; these figures \
                 are the primary's, and leave out the copy",
                outcome.standby_nodes
            );
        }
    }

    /// Where nothing gains, the best policy is none.
    fn leave_alone(&mut self, seen: &Seen, Outlook { outcome, .. }: &Outlook) {
        (self.expected_remote_share, self.move_bytes, self.move_seconds) =
            (self.remote_share, Some(Bytes::ZERO), Some(0.0));
        if seen.is_steered {
            self.notes.push("the daemon steers it already, and this is what is left".into());
        } else if outcome.moving > Bytes::ZERO {
            self.notes.push(format!(
                "`placement.strategy: adaptive` would still move {}: {}",
                outcome.moving.human(),
                outcome.reason
            ));
        }
        if self.remote_share > Some(TUNABLES.partitioning.remote) && seen.could_use_standby() {
            self.notes.push(
                "it mostly reads, so a copy on another node (`engine.standby_of`) could serve the \
                 readers there, if they can be sent to it and may see stale data"
                    .into(),
            );
        }
    }
}
