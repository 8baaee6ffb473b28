//! For a cause that shows in a second: its culprit, the evidence, and what to do.

use serde_json::json;

use super::second::{Group, Second};
use super::signals::{is_stall, is_storm, is_surge};
use super::time::Spent;
use super::usual::{Usual, stretch};
use super::wording::{amount, counted, duration, traffic, usually};
use crate::Bytes;
use crate::analysis::wait_class::WaitClass;
use crate::incident::{Cause, Culprit, Finding, Remedy};
use crate::text::percent;

/// A smaller backend is not to blame for a lack of memory.
pub const LARGE: Bytes = Bytes::mib(32);
const POOLER: (&str, &str) = ("pools.pooler.port", "6432");

pub fn of(cause: Cause, second: &Second, usual: &Usual) -> Finding {
    match cause {
        Cause::Lock => lock(second),
        Cause::Lwlock => lwlock(second),
        Cause::OwnLoad if is_surge(second) => surge(second, usual),
        Cause::OwnLoad => heavy_statements(second, usual),
        Cause::OtherProcess => other_process(second, usual),
        Cause::Throttled => throttled(second),
        Cause::Steal => steal(second),
        Cause::Memory => memory(second),
        Cause::Disk | Cause::Checkpoint => disk(second, usual),
        Cause::Connections => connections(second, usual),
        Cause::Crash | Cause::Unknown => unknown(second),
    }
}

/// What clients felt.
pub fn felt(second: &Second, usual: &Usual) -> String {
    let held = second.time.held_up();
    let age =
        second.statement_age.filter(|age| *age > usual.statement_age().map_or(0.1, |it| 2.0 * it));
    let parts = [
        second.clients.is_full().then(|| "new clients could not connect".into()),
        (second.clients.transactions_per_second == Some(0.0) && held > 0.0).then(|| {
            let usual = usual.transactions.get().filter(|usual| *usual >= 1.0);
            format!("no transaction ended{}", usually(usual, |it| amount(it) + " a second"))
        }),
        (held >= 0.05).then(|| format!("{} held up at a time", counted(held, "session"))),
        age.map(|age| {
            let usually = usually(usual.statement_age(), duration);
            format!("statements had run for {}{usually}", duration(age))
        }),
        is_storm(second).then(|| "new connections waited for a CPU".into()),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join("; ")
}

fn sessions(second: &Second, spent: Spent) -> String {
    counted(second.time[spent], "session")
}

fn top(second: &Second, by: impl Fn(&Group) -> f64) -> Option<&Group> {
    second.groups.iter().filter(|it| by(it) > 0.0).max_by(|a, b| by(a).total_cmp(&by(b)))
}

fn who(group: Option<&Group>) -> Culprit {
    group.map(|group| group.who.clone()).unwrap_or_default()
}

fn in_unit(unit: &str) -> Culprit {
    Culprit { unit: Some(unit.into()), ..Culprit::default() }
}

fn waiters(second: &Second, spent: Spent) -> Option<String> {
    let who = Culprit { pid: None, ..top(second, |it| it.time[spent])?.who.clone() };
    Some(format!("most of those that waited were of {who}"))
}

fn queue(second: &Second) -> String {
    let running = amount(second.time[Spent::Running]);
    format!("{} queued for a CPU while {running} ran", sessions(second, Spent::Queued))
}

fn lock(second: &Second) -> Finding {
    let event = second.top_event(&["Lock"]).unwrap_or("Lock");
    let longest = duration(second.longest_lock_wait);
    let mut evidence = vec![format!(
        "{} waited, mostly for {event}; the oldest statement had run for {longest}",
        sessions(second, Spent::Lock)
    )];
    let mut culprit = second.holder.as_ref().map(|it| it.who.clone()).unwrap_or_default();
    let (summary, remedy) = match &second.holder {
        _ if !is_stall(second) => {
            culprit = who(top(second, |it| it.time[Spent::Lock]));
            let class = WaitClass::of("Lock", event.trim_start_matches("Lock:"));
            ("sessions queued for the same lock".into(), class.remedy())
        }
        Some(holder) => {
            evidence.push(format!("the holder began {} earlier", duration(holder.age)));
            evidence.extend(waiters(second, Spent::Lock));
            let remedy = if holder.state.starts_with("idle") {
                "Have that client commit sooner, and set idle_in_transaction_session_timeout for \
                 its role. If it still holds the lock, end it with pg_terminate_backend()."
            } else {
                "Run that statement in smaller steps or at a quiet time, and set lock_timeout for \
                 schema changes. If it still runs, stop it with pg_cancel_backend()."
            };
            (format!("stalled by a lock whose holder was {}", holder.state), remedy)
        }
        None => (
            "stalled by a lock that no session was seen to hold".into(),
            "Look in pg_prepared_xacts for a transaction that was left behind.",
        ),
    };
    Finding { cause: Cause::Lock, summary, culprit, evidence, remedy: Remedy::new(remedy) }
}

fn lwlock(second: &Second) -> Finding {
    let is_its = |name: &&String| name.starts_with("LWLock:") && !name.ends_with(":WALWrite");
    let events = second.events.iter().filter(|(name, _)| is_its(name));
    let event = events.max_by(|a, b| a.1.total_cmp(b.1)).map_or("LWLock:", |(name, _)| name);
    let class = WaitClass::of("LWLock", event.trim_start_matches("LWLock:"));
    // The server does not say who holds one. A heavy statement is likelier to than a waiter.
    let heavy = top(second, |it| it.heavy).filter(|it| it.heavy >= 0.25);
    let waited = format!("{} waited for lightweight locks", sessions(second, Spent::Lwlock));
    let remedy = Remedy::new(match class {
        WaitClass::Other => {
            "Have fewer sessions do that at a time. \"Wait Events\" in PostgreSQL's manual says what the lock guards."
        }
        known => known.remedy(),
    });
    Finding {
        cause: Cause::Lwlock,
        summary: format!("sessions contended for {}", event.trim_end_matches(':')),
        culprit: who(heavy.or(top(second, |it| it.time[Spent::Lwlock]))),
        evidence: [Some(waited), waiters(second, Spent::Lwlock)].into_iter().flatten().collect(),
        remedy: match class.remedy().contains("pools.pooler") {
            true => remedy.with(POOLER.0, POOLER.1),
            false => remedy,
        },
    }
}

fn surge(second: &Second, usual: &Usual) -> Finding {
    let connected = second.clients.connected;
    let usually = usually(usual.connected.get(), amount);
    Finding {
        cause: Cause::OwnLoad,
        summary: format!(
            "far more sessions had work than its {}",
            counted(second.host.cpus, "CPU")
        ),
        culprit: who(top(second, |it| it.time[Spent::Running] + it.time[Spent::Queued])),
        evidence: vec![queue(second), format!("{connected} clients were connected{usually}")],
        remedy: Remedy::new("Let fewer in at a time, or add CPUs.").with(POOLER.0, POOLER.1),
    }
}

fn heavy_statements(second: &Second, usual: &Usual) -> Finding {
    let culprit = who(top(second, |it| it.heavy));
    let (heavy, cpus) = (amount(second.heavy()), counted(second.host.cpus, "CPU"));
    let mut evidence = vec![format!("long statements ran on {heavy} of {cpus}"), queue(second)];
    evidence.extend(stretch(second).filter(|it| *it >= 1.5).map(|stretch| {
        let usually = usually(usual.stretch.get(), amount);
        format!("short statements took {} times their CPU time{usually}", amount(stretch))
    }));
    let class = match culprit.command.as_deref() {
        Some("autovacuum") => json!({"name": "vacuum", "backend": "autovacuum", "weight": 20}),
        Some("walsender") => json!({"name": "senders", "backend": "walsender", "weight": 20}),
        Some(_) => json!({"name": "workers", "backend": "background", "weight": 20}),
        None => json!({"name": "slow", "longer_than": "1s", "weight": 5}),
    };
    Finding {
        cause: Cause::OwnLoad,
        summary: "the server's own long statements took the CPUs".into(),
        culprit,
        evidence,
        remedy: Remedy::new("Add a class that gives such work less weight, or make it cheaper.")
            .with("classes", json!([class]).to_string()),
    }
}

fn other_process(second: &Second, usual: &Usual) -> Finding {
    let other = usual.intruders(second).1.cloned().unwrap_or_default();
    let name = match other.processes {
        0 | 1 => other.command().into(),
        count => format!("{count} processes of {}", other.command()),
    };
    let cpus = counted(second.host.cpus, "CPU");
    let rest = Some(second.host.other_cpus() - other.cpus).filter(|rest| *rest >= 0.1);
    let rest =
        rest.map(|rest| format!(", and further programs on {}", amount(rest))).unwrap_or_default();
    // A policy may list neither a server nor the daemon as a neighbour.
    let is_ours = |name: &str| name.starts_with("postgres") || name.starts_with("numasteer");
    let unit = other.who.unit.as_ref().filter(|it| it.ends_with(".service") && !is_ours(it));
    let remedy = match unit.filter(|_| !is_ours(other.command())) {
        Some(unit) => Remedy::new("Give that unit less weight, or run it elsewhere.")
            .with("neighbours", json!([{"unit": unit, "weight": 10}]).to_string()),
        None => Remedy::new(
            "Run it elsewhere, or in a unit of low weight: systemd-run -p CPUWeight=10 COMMAND.",
        ),
    };
    Finding {
        cause: Cause::OtherProcess,
        summary: format!("{name} took the CPUs"),
        evidence: vec![
            format!("{name} ran on {} of {cpus}{rest}", amount(other.cpus)),
            queue(second),
        ],
        culprit: other.who,
        remedy,
    }
}

fn throttled(second: &Second) -> Finding {
    let quota = second.host.quota.clone().unwrap_or_default();
    let busiest = top(second, |it| it.time[Spent::Running]).map(|it| &it.who);
    let busiest = busiest.map(|who| format!("most of the quota went to {who}"));
    let stopped =
        format!("{} stood still until the next period", sessions(second, Spent::Throttled));
    Finding {
        cause: Cause::Throttled,
        summary: format!("the server used up its quota of {}", counted(quota.cpus, "CPU")),
        culprit: in_unit(&quota.unit),
        evidence: [stopped].into_iter().chain(busiest).collect(),
        remedy: Remedy::new("Raise or remove the unit's CPUQuota=, or the container's CPU limit."),
    }
}

fn steal(second: &Second) -> Finding {
    Finding {
        cause: Cause::Steal,
        summary: "the hypervisor gave this machine's CPUs to others".into(),
        culprit: Culprit::default(),
        evidence: vec![
            format!("it took {} of the CPU time that was wanted", percent(second.host.steal)),
            format!("{} waited for that", sessions(second, Spent::Stolen)),
        ],
        remedy: Remedy::new(
            "Ask for dedicated CPUs or another host. A burstable machine may be out of credits.",
        ),
    }
}

fn memory(second: &Second) -> Finding {
    let host = &second.host;
    let mut evidence = vec![format!(
        "processes were stalled for memory {} of the time",
        percent(host.memory_stall)
    )];
    evidence.extend(
        second
            .clients
            .memory_bytes
            .map(|all| format!("the backends had {} of their own", all.human())),
    );
    let other = match &host.memory_limit {
        Some(limit) => host.shares_the_limit.as_ref().filter(|it| {
            let largest = second.clients.largest.as_ref().map(|(_, size)| *size);
            Some(it.memory_bytes) > largest && it.memory_bytes.0 >= limit.bytes.0 / 10
        }),
        None => (host.others.iter().max_by_key(|it| it.memory_bytes))
            .filter(|it| Some(it.memory_bytes) > second.clients.memory_bytes),
    };
    let backend = second.clients.largest.as_ref().filter(|(_, size)| *size >= LARGE);
    let (mut culprit, remedy) = match (other, backend) {
        (Some(other), _) => {
            evidence.push(format!("{} had {}", other.command(), other.memory_bytes.human()));
            (other.who.clone(), Remedy::new("Give that program a MemoryMax=, or run it elsewhere."))
        }
        (None, Some((who, size))) => {
            evidence.push(format!("the largest had {}", size.human()));
            let text = "Lower work_mem for that role, or let the memory guard stop such queries.";
            (who.clone(), Remedy::new(text).with("memory.guard", "on"))
        }
        (None, None) => (
            Culprit::default(),
            Remedy::new("Give the server more memory, or lower shared_buffers or max_connections."),
        ),
    };
    let summary = match &host.memory_limit {
        Some(limit) => {
            culprit.unit.get_or_insert(limit.unit.clone());
            format!("the server was at its memory limit of {}", limit.bytes.human())
        }
        None => "the host was short of memory".into(),
    };
    Finding { cause: Cause::Memory, summary, culprit, evidence, remedy }
}

fn disk(second: &Second, usual: &Usual) -> Finding {
    let event = second.top_event(&["IO"]).map(|it| format!(", mostly in {it}")).unwrap_or_default();
    let mut evidence =
        vec![format!("{} waited for the disk{event}", sessions(second, Spent::Disk))];
    let disk = second.host.disk.clone().unwrap_or_default();
    evidence.extend(disk.latency.map(|latency| {
        let usually = usually(usual.disk_latency.get(), duration);
        let [read, written] = [disk.read, disk.written].map(traffic);
        let (name, latency) = (&disk.name, duration(latency));
        format!("{name} took {latency} a request{usually}, reading {read} and writing {written}")
    }));
    let is_much = |bytes: f64| bytes >= (0.3 * (disk.read + disk.written)).max(1e6);
    let other = second.host.others.iter().max_by(|a, b| a.io.total_cmp(&b.io));
    let other = other.filter(|it| is_much(it.io));
    let backend = second.most_io.as_ref().filter(|(_, io)| is_much(*io));
    evidence.extend(other.map(|it| format!("{} moved {}", it.command(), traffic(it.io))));
    evidence.extend(backend.map(|(who, io)| format!("{who} moved {}", traffic(*io))));
    let other = other.filter(|it| backend.is_none_or(|(_, io)| it.io > *io));

    let (cause, summary, culprit, remedy) = if let Some(other) = other {
        let remedy = "Run it at a quiet time, or limit it with IOWriteBandwidthMax= and IOReadBandwidthMax=.";
        (Cause::Disk, format!("{} kept the disk busy", other.command()), other.who.clone(), remedy)
    } else if second.checkpointing >= 0.5 {
        evidence
            .push(format!("the checkpointer worked {} of the time", percent(second.checkpointing)));
        let (culprit, remedy) = match (&second.checkpoint_asker, backend) {
            (Some(asker), _) => (
                asker.clone(),
                "That session asked for it. Have backups take a spread checkpoint, and run no CHECKPOINT under load.",
            ),
            (None, writer) => (
                writer.map_or_else(
                    || Culprit { command: Some("checkpointer".into()), ..Culprit::default() },
                    |(who, _)| who.clone(),
                ),
                "Raise max_wal_size and checkpoint_timeout, and keep checkpoint_completion_target at 0.9.",
            ),
        };
        (Cause::Checkpoint, "a checkpoint kept the disk busy".into(), culprit, remedy)
    } else if let Some(unit) = &second.host.io_limit {
        let remedy = "Raise or remove the I/O limits of the unit or the container.";
        (Cause::Disk, "the server was at its limit on I/O".into(), in_unit(unit), remedy)
    } else if let Some((who, _)) = backend {
        let remedy =
            "Run that statement in smaller steps or at a quiet time, or use a faster disk.";
        (Cause::Disk, "one statement kept the disk busy".into(), who.clone(), remedy)
    } else {
        let remedy = "Check the device, and a cloud volume's IOPS and burst credits. `numasteerctl bench commit` measures it.";
        (Cause::Disk, "the disk was slow".into(), Culprit::default(), remedy)
    };
    Finding { cause, summary, culprit, evidence, remedy: Remedy::new(remedy) }
}

fn connections(second: &Second, usual: &Usual) -> Finding {
    let (clients, host) = (&second.clients, &second.host);
    let usually = usually(usual.connected.get(), amount);
    let (summary, culprit, evidence) = if clients.is_full() {
        let (culprit, count) = clients.most_slots.clone().unwrap_or_default();
        let (connected, limit) = (clients.connected, clients.limit);
        let taken = match connected.saturating_sub(limit) {
            0 => format!("{connected} of {limit} slots were taken"),
            more => format!("{connected} slots were taken, {more} of them reserved"),
        };
        let evidence = vec![taken + &usually, format!("the culprit had {count} of them")];
        ("every connection slot was taken", culprit, evidence)
    } else {
        let evidence = vec![
            format!(
                "backends that came and went used {} of {}",
                amount(host.churn),
                counted(host.cpus, "CPU")
            ),
            format!("the host started {} processes a second", amount(host.forks)),
        ];
        (
            "a storm of new connections took the CPUs",
            clients.newcomers.clone().unwrap_or_default(),
            evidence,
        )
    };
    Finding {
        cause: Cause::Connections,
        summary: summary.into(),
        culprit,
        evidence,
        remedy: Remedy::new("Have that client keep a small pool, or send it through a pooler.")
            .with(POOLER.0, POOLER.1),
    }
}

fn unknown(second: &Second) -> Finding {
    let late = counted(second.late[Spent::Other], "session");
    let event = second.top_event(&["IPC", "BufferPin", "Unknown"]);
    let (what, remedy) = match event.and_then(|event| event.split_once(':')) {
        Some((kind, name)) => {
            (format!("waited for {kind}:{name}"), WaitClass::of(kind, name).remedy())
        }
        None => (
            "had no wait event, and neither ran nor queued".into(),
            "See whether they are stopped or frozen, and look in the kernel's log.",
        ),
    };
    let evidence = [Some(format!("{late} {what}")), waiters(second, Spent::Other)];
    Finding {
        cause: Cause::Unknown,
        summary: "sessions were stalled, and the evidence names no cause".into(),
        culprit: Culprit::default(),
        evidence: evidence.into_iter().flatten().collect(),
        remedy: Remedy::new(remedy),
    }
}
