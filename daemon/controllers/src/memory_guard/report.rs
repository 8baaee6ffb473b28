//! What is shown of the memory guard.

use numasteer_model::facts::Fact;
use numasteer_model::incident::{Cause, Finding, Incident, Remedy};
use numasteer_model::memory_guard::{Action, GuardMode, GuardStatus, Reason, Shortage, Step};
use numasteer_model::series::{Series, bytes, counter, gauge};
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::text::Block;

pub(super) const NAME: &str = "memory_guard";
const ACTIONS_SHOWN: usize = 5;

pub fn of(cluster: &ClusterStatus) -> Option<GuardStatus> {
    cluster.sections.get(NAME)
}

pub(super) fn series(cluster: &ClusterStatus) -> Vec<Series> {
    let status = of(cluster);
    let mut counts = Vec::new();
    for (step, action) in [(Step::Cancel, "cancel"), (Step::Terminate, "terminate")] {
        for (reason, cause) in [(Reason::NoRoom, "no_room"), (Reason::ClassLimit, "class_limit")] {
            for is_sent in [true, false] {
                let labels = [
                    ("action", action.into()),
                    ("reason", cause.into()),
                    ("sent", is_sent.to_string()),
                ];
                counts.push((
                    labels.into(),
                    status.as_ref().map(|it| it.count(step, reason, is_sent) as f64),
                ));
            }
        }
    }
    let watching = status.as_ref().filter(|it| it.room.is_some());
    vec![
        gauge("memory_guard_on", "Whether the memory guard would end a query now.")
            .value(status.as_ref().map(|it| f64::from(it.reason.is_none() && it.room.is_some()))),
        gauge("memory_guard_room_bytes", "The memory that is left, where the least is.")
            .value(watching.and_then(|it| it.room.as_ref()).map(|room| bytes(room.left_bytes)))
            .plotted_as("Memory left, in bytes"),
        gauge(
            "memory_guard_largest_backend_bytes",
            "The largest backend's own memory, if it is large.",
        )
        .value(watching.and_then(|it| it.largest.as_ref()).map(|it| bytes(it.size_bytes)))
        .plotted_as("Largest backend, in bytes"),
        counter(
            "memory_guard_actions",
            "Queries and sessions that were ended, or would have been.",
        )
        .samples(counts),
    ]
}

pub(super) fn facts(cluster: &ClusterStatus) -> Vec<Fact> {
    let Some(status) = of(cluster) else { return Vec::new() };
    let actions = status.actions.iter().map(|action| of_action(action, status.mode));
    actions.chain(status.shortage.as_ref().map(of_shortage)).collect()
}

fn of_action(action: &Action, mode: GuardMode) -> Fact {
    let Action { unix_time, step, reason, backend, not_sent, .. } = action;
    let felt = match (not_sent, step) {
        (Some(_), _) => "nothing was ended",
        (None, Step::Cancel) => "one query was cancelled",
        (None, Step::Terminate) => "one session was ended",
    };
    let mut evidence = vec![format!("it held {}", backend.text()), action.why()];
    evidence.extend(not_sent.as_ref().map(|why| format!("no signal was sent: {why}")));
    evidence.extend(action.is_freed.then(|| "it has given memory back since".into()));
    let remedy = Remedy::new(match (reason, step) {
        (Reason::ClassLimit, _) => {
            "Have it use less, as with a lower work_mem, or raise the class's `memory`."
        }
        (Reason::NoRoom, Step::Cancel) => {
            "Have the query use less, as with a lower work_mem for its role."
        }
        (Reason::NoRoom, Step::Terminate) => {
            "Close cursors and prepared statements that are done with, or give connections a shorter life."
        }
    });
    let is_to_be_turned_on = not_sent.is_some() && mode != GuardMode::On;
    let finding = Finding {
        cause: Cause::Memory,
        summary: format!(
            "the memory guard {} of {}, {}",
            action.what(),
            backend.size_bytes.human(),
            action.why()
        ),
        culprit: backend.culprit.clone(),
        evidence,
        remedy: if is_to_be_turned_on { remedy.with("memory.guard", "on") } else { remedy },
    };
    let incident = Incident {
        start: *unix_time,
        end: *unix_time,
        felt: felt.into(),
        finding,
        also: Vec::new(),
    };
    Fact::of_incident(action.text(), incident)
}

fn of_shortage(shortage: &Shortage) -> Fact {
    let Shortage { unix_time, ended, room, process } = shortage;
    let finding = Finding {
        cause: Cause::Memory,
        summary: format!(
            "memory ran short, with {}, and ending a query would not help",
            room.text()
        ),
        culprit: process.as_ref().map(|it| it.culprit.clone()).unwrap_or_default(),
        evidence: vec![shortage.cause()],
        remedy: Remedy::new(
            "Limit what took the memory, as with MemoryMax on its unit, or lower shared_buffers.",
        ),
    };
    let (start, end) = (*unix_time, ended.unwrap_or(*unix_time));
    let felt = "the server was at risk of being killed".into();
    Fact::of_incident(shortage.text(), Incident { start, end, felt, finding, also: Vec::new() })
}

pub(super) fn text(status: &Status) -> Vec<Block> {
    let mut blocks = Vec::new();
    for cluster in &status.clusters {
        let Some(guard) = of(cluster) else { continue };
        let name =
            if status.clusters.len() > 1 { format!("{}: ", cluster.name) } else { String::new() };
        let mut line =
            |label, text: String| blocks.push(Block::Line { label, text: name.clone() + &text });
        if let Some(room) = &guard.room {
            let largest =
                guard.largest.iter().map(|it| format!("; the largest backend holds {}", it.text()));
            let state = match (guard.mode, &guard.reason) {
                (_, None) => "is on".into(),
                (GuardMode::On, Some(why)) => format!("only reports ({why})"),
                (_, Some(_)) => "only reports".into(),
            };
            line(
                "Memory",
                format!("{}{}; the guard {state}", room.text(), String::from_iter(largest)),
            );
        } else if let Some(why) =
            guard.unavailable_reason.as_ref().filter(|_| cluster.engine.pid.is_some())
        {
            line("Memory", format!("not watched: {why}"));
        }
        if let Some(shortage) = guard.shortage.as_ref().filter(|it| it.ended.is_none()) {
            line("Memory", shortage.text());
        }
        for action in guard.actions.iter().rev().take(ACTIONS_SHOWN) {
            line(
                "Guard",
                format!(
                    "{}: {} of {}, {}",
                    action.time(),
                    action.what(),
                    action.backend.text(),
                    action.why()
                ),
            );
        }
    }
    blocks
}
