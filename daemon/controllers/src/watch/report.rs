//! What is shown of the sessions' time and of incidents.

use numasteer_model::facts::Fact;
use numasteer_model::incident::{Cause, Incident};
use numasteer_model::series::{Series, bytes, counter, gauge};
use numasteer_model::status::{ClusterStatus, Status};
use numasteer_model::text::Block;
use numasteer_model::watch::{Figures, Times, WatchStatus, amount, duration, traffic};

/// The series that the report stacks.
pub const SESSIONS: &str = "sessions";

pub fn series(cluster: &ClusterStatus) -> Vec<Series> {
    let watch = WatchStatus::of(cluster);
    let now = watch.as_ref().and_then(|it| it.now.as_ref());
    let figure = |read: fn(&Figures) -> Option<f64>| now.and_then(read);
    let by_state = |times: Option<Times>| {
        let all = times.into_iter().flat_map(|times| times.iter());
        all.map(|(spent, time)| (vec![("state", spent.name().to_owned())], Some(time)))
    };
    let current = watch.as_ref().and_then(WatchStatus::current).map(|it| it.finding.cause);
    let causes = Cause::ALL.into_iter().filter(|_| now.is_some() || current.is_some());
    let is_current = |cause: Cause| {
        (vec![("cause", cause.name().to_owned())], Some(f64::from(Some(cause) == current)))
    };
    vec![
        gauge(SESSIONS, "Sessions that were not idle in the last second, by how they spent it.")
            .samples(by_state(now.map(|it| it.time)))
            .plotted_as("Where the sessions' time went"),
        counter("session_seconds", "The time of sessions that were not idle, by how it was spent.")
            .samples(by_state(watch.as_ref().map(|it| it.seconds))),
        gauge("incident", "Whether an incident of this cause goes on.")
            .samples(causes.map(is_current)),
        counter("crashes", "Times that the server crashed, whoever restarted it.")
            .value(watch.as_ref().map(|it| f64::from(it.crashes))),
        gauge("transactions_per_second", "Commits and rollbacks.")
            .value(figure(|it| it.transactions_per_second)),
        gauge("connections", "Clients that are connected.")
            .value(figure(|it| Some(it.connections.into())))
            .plotted_as("Connections"),
        gauge("connection_limit", "The connections that ordinary roles may have.")
            .value(figure(|it| Some(it.connection_limit.into()))),
        gauge("backend_memory_bytes", "The memory that the server's processes have of their own.")
            .value(figure(|it| it.backend_memory_bytes.map(bytes)))
            .plotted_as("The backends' own memory"),
        gauge("disk_latency_seconds", "The mean time for a request, on the server's slowest disk.")
            .value(figure(|it| it.disk.as_ref()?.latency))
            .plotted_as("Disk latency"),
        gauge("checkpointing_ratio", "The share of the time in which the checkpointer worked.")
            .value(figure(|it| Some(it.checkpointing)))
            .plotted_as("Checkpointer at work"),
    ]
}

pub fn facts(cluster: &ClusterStatus) -> Vec<Fact> {
    let incidents = WatchStatus::of(cluster).unwrap_or_default().incidents;
    // The text is the key, so it cannot name a cause, which may change.
    incidents.into_iter().map(|it| Fact::of_incident("an incident began", it)).collect()
}

pub fn text(status: &Status) -> Vec<Block> {
    let line = |label, text| Block::Line { label, text };
    let [only] = &status.clusters[..] else {
        let incident = |cluster: &ClusterStatus| {
            let headline = headline(WatchStatus::of(cluster)?.current()?);
            Some(line("Incident", format!("{}: {headline}", cluster.name)))
        };
        return status.clusters.iter().filter_map(incident).collect();
    };
    let Some(watch) = WatchStatus::of(only) else { return Vec::new() };
    let incident =
        watch.current().map(|it| line("Incident", headline(it) + "; see `numasteerctl why`"));
    let figures = match &watch.now {
        Some(now) => vec![
            line("Sessions", time(&now.time)),
            line("Clients", clients(now)),
            line("Disk", disk(now)),
        ],
        None => vec![line(
            "Sessions",
            format!("unavailable: {}", watch.reason.clone().unwrap_or_default()),
        )],
    };
    incident.into_iter().chain(figures).collect()
}

pub fn headline(Incident { finding, .. }: &Incident) -> String {
    match finding.culprit.to_string() {
        nobody if nobody.is_empty() => finding.summary.clone(),
        culprit => format!("{} ({culprit})", finding.summary),
    }
}

pub fn time(time: &Times) -> String {
    let parts = time.ranked().into_iter().filter(|(_, sessions)| *sessions >= 0.005);
    let parts: Vec<_> =
        parts.map(|(spent, it)| format!("{} {}", spent.name(), amount(it))).collect();
    if parts.is_empty() { "none is busy".into() } else { parts.join(", ") }
}

pub fn clients(now: &Figures) -> String {
    let rate = now.transactions_per_second.map(amount);
    let parts = [
        Some(format!("{} of {} connected", now.connections, now.connection_limit)),
        rate.map(|rate| format!("{rate} transactions a second")),
        now.backend_memory_bytes.map(|size| format!("{} of their own", size.human())),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

pub fn disk(now: &Figures) -> String {
    let Some(disk) = &now.disk else { return "unavailable: the data is on no block device".into() };
    let checkpoint = if now.checkpointing > 0.0 { ", checkpoint" } else { "" };
    match disk.latency.map(duration) {
        Some(latency) => {
            let [read, written] = [disk.read, disk.written].map(traffic);
            format!(
                "{}: {latency} a request, reads {read}, writes {written}{checkpoint}",
                disk.name
            )
        }
        None => format!("{}: idle{checkpoint}", disk.name),
    }
}
