//! From what each policy would do to one cluster, to what can be said of it.

use super::play::{Outcome, Outlook, Remedy};
use super::report::{Forecast, PlacementGain, Verdict};
use super::seen::Seen;
use crate::status::Shape;
use crate::tunables::TUNABLES;
use crate::{Bytes, ClusterName};

const ADAPTIVE: &str = "placement: {strategy: adaptive}\n";
const WITH_PACKETS: &str = "placement: {strategy: adaptive, steer_packets: on}\n";
const BY_CACHE: &str = "pools: {by: cache}\n";
const WEIGHTS: &str = "weights: on\n";

pub(super) fn judge(name: &ClusterName, seen: &Seen, outlooks: &[Outlook]) -> Forecast {
    let (least, busy) = (TUNABLES.forecast.busy, seen.busy);
    match outlooks.first() {
        None => Forecast::unknown("the server was idle; ask again under its usual load".into()),
        Some(_) if busy < least => {
            Forecast::unknown(format!("it was seen at work for {busy} s, and it takes {least}"))
        }
        Some(first) => Forecast {
            was_busy: true,
            crowded: seen.crowded().cloned(),
            ..placement(seen, first, outlooks).with_class(name, seen, first.remedy)
        },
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
    let away = best.packets.away();
    let mut forecast = Forecast {
        away_from_packets_share: away.map(|(now, _)| now),
        expected_away_from_packets_share: away.map(|(_, then)| then),
        verdict: Verdict::WouldHelp,
        reason: outcome.reason.clone(),
        remote_share,
        expected_remote_share: seen.share(best.remote),
        move_bytes: Some(outcome.moving),
        move_seconds: Some(outcome.move_seconds),
        notes: outcome.limitations.clone(),
        ..Forecast::default()
    };
    let joins_packets =
        away.is_some_and(|(now, then)| now - then >= TUNABLES.forecast.packets_gain);
    if by_cache.is_some() || gain(best) >= least || joins_packets {
        let placement = if away.is_some() { WITH_PACKETS } else { ADAPTIVE };
        let keys = [placement, if by_cache.is_some() { BY_CACHE } else { "" }];
        forecast.policy = (!is_given).then(|| keys.concat());
        forecast.reason = action(outcome);
        forecast.qualify(seen, best);
        forecast.placement =
            Some(PlacementGain { reason: forecast.reason.clone(), by_cache: by_cache.is_some() });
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

fn action(Outcome { shape, nodes, reason, keeps_caches_apart, .. }: &Outcome) -> String {
    let nodes = format!("node{} {nodes}", if nodes.len() == 1 { "" } else { "s" });
    match (shape, keeps_caches_apart) {
        (Shape::Partitioned, true) => {
            format!("tenants would get caches of their own, since {reason}")
        }
        (Shape::Partitioned, _) => {
            format!("tenants would be partitioned over {nodes}, since {reason}")
        }
        (Shape::Confined, true) => format!("it would be confined to fewer caches, since {reason}"),
        (Shape::Confined, _) => format!("it would be confined to {nodes}, since {reason}"),
        (Shape::WithPackets, _) => {
            format!("backends would be held where their packets arrive, since {reason}")
        }
        (Shape::Interleaved, _) => format!("its pages would be spread evenly over {nodes}"),
        (Shape::Unmanaged, _) => "its backends would be held nearer to their pages".into(),
    }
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

    /// Adds what a weight would do, which is apart from where anything is.
    fn with_class(mut self, name: &ClusterName, seen: &Seen, remedy: &Remedy) -> Self {
        let Some(crowded) = seen.crowded() else {
            let unseen =
                "its CPUs are full; whether long queries crowd out short ones is not known";
            self.notes.extend(seen.may_be_crowded_unseen().then(|| unseen.into()));
            return self;
        };
        let found = format!("long queries want {:.1} CPUs", crowded.long_queries);
        let (is_relieved, keys) = match (remedy, crowded.suggestion()) {
            (Remedy::Given(it), _) => (
                it.weights.is_on()
                    && crowded.is_relieved_by(&it.of(name).unwrap_or(&it.defaults).classes),
                None,
            ),
            // Another list would replace the operator's.
            (_, Some(class)) if crowded.has_classes => {
                self.notes.push(format!(
                    "put this first among the policy's `classes`: {}",
                    class.entry()
                ));
                (true, Some(WEIGHTS.into()))
            }
            (_, class) => (class.is_some(), class.map(|class| format!("{WEIGHTS}{class}\n"))),
        };
        if !is_relieved {
            let cure = crowded.suggestion().map_or_else(
                || {
                    "a role or an application_name of their own would let a class hold them back"
                        .into()
                },
                |class| format!("this policy lacks `weights: on` and `{class}`"),
            );
            self.notes.push(format!("{found}, and short ones queue behind them; {cure}"));
            return self;
        }
        self.add_gain(format!(
            "{found}, and with a class short ones would no longer queue behind them"
        ));
        self.policy = keys.map(|keys| self.policy.take().unwrap_or_default() + &keys);
        self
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
            outcome.shape == Shape::Partitioned && seen.pages.is_none() && !seen.has_one_node,
            "what its pages hold is not known; if tenants share huge pages, more stays remote",
        );
        note(
            seen.is_steered,
            "a daemon was steering it meanwhile, and may have been on its way there",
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
        self.expected_away_from_packets_share = self.away_from_packets_share;
        if seen.is_steered {
            self.notes.push("the daemon steers it already, and this is what is left".into());
        } else if outcome.moving > Bytes::ZERO {
            self.notes.push(format!(
                "`placement.strategy: adaptive` would still move {}: {}",
                outcome.moving.human(),
                action(outcome)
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
