//! Joins seconds of trouble into incidents.
//!
//! Each cause has episodes of its own, so one that lasts hides no other. Episodes that begin
//! together are one incident.

use std::collections::BTreeMap;

use super::findings::{self, LARGE};
use super::second::Second;
use super::signals::{self, Signal};
use super::usual::{HABIT, Usual};
use crate::Bytes;
use crate::incident::{Cause, Culprit, Finding, Incident, Remedy};

/// In seconds. An episode counts once it has shown for this long.
const CONFIRMED: f64 = 3.5;
/// Until then it is forgotten after a pause of this length. From then on, it ends after the next.
const PAUSE: f64 = 1.5;
const END: f64 = 5.0;
/// Episodes whose starts are this close are one incident.
const TOGETHER: f64 = 4.0;
/// An incident is listed for this long after its end, for the history to take it.
const LISTED: f64 = 20.0;
/// It begins only where its cause holds up this many times as many sessions as usual.
const UNUSUAL: f64 = 2.0;
/// An episode has its culprit after this long, and another one makes a new incident.
const SETTLED: f64 = 10.0;
const MOST_SUSPECTS: usize = 32;

#[derive(Default)]
pub struct Detector {
    usual: Usual,
    episodes: BTreeMap<Cause, Episode>,
    incidents: Vec<Open>,
    now: f64,
}

/// What is known of a crash.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Crash {
    /// Unix seconds: when the server was last seen well.
    pub at: f64,
    /// The process that died first, and of which signal.
    pub victim: Option<(Culprit, String)>,
    /// Whether the kernel killed a process for lack of memory just then.
    pub is_out_of_memory: bool,
    pub largest: Option<(Culprit, Bytes)>,
    pub is_postmaster: bool,
    pub clients: u32,
}

#[derive(Default)]
struct Episode {
    since: f64,
    until: f64,
    shown_for: f64,
    shown_as_symptom: f64,
    /// The findings that it had, by cause and by culprit without its pid.
    suspects: BTreeMap<(Cause, Culprit), Suspect>,
    /// At its worst: how many sessions were held up, and what clients felt.
    felt: (f64, String),
    /// The start of its incident.
    incident: Option<u64>,
    /// The last seconds, if they had another culprit and were much worse. It takes over if they last.
    rival: Option<Box<Episode>>,
}

#[derive(Default)]
struct Suspect {
    /// Seconds of sessions' time.
    weight: f64,
    most_held: f64,
    finding: Finding,
}

struct Open {
    start: u64,
    until: f64,
    parts: BTreeMap<Cause, Part>,
}

struct Part {
    /// The least comes first, and among equals the weightiest.
    rank: u8,
    weight: f64,
    felt: String,
    finding: Finding,
}

impl Detector {
    pub fn add(&mut self, second: &Second) {
        self.pass_time(second.since);
        self.episodes.retain(|_, it| it.incident.is_some() || second.since - it.until <= PAUSE);
        let signals = signals::all(second, &self.usual);
        let is_trouble = signals.iter().any(|signal| signal.shows);
        for signal in signals {
            let seconds = second.until - second.since;
            self.usual.learn_held(signal.cause, signal.held, seconds, signal.shows);
            let is_news =
                signal.is_grave || signal.held >= UNUSUAL * self.usual.held_by(signal.cause);
            if signal.shows && (is_news || self.episodes.contains_key(&signal.cause)) {
                self.extend(signal, second);
            }
        }
        self.usual.learn(second, is_trouble);
    }

    /// Ends what has not shown up to this Unix time.
    pub fn pass_time(&mut self, now: f64) {
        // After a step back of the clock, nothing would ever end.
        if self.incidents.iter().any(|it| now < it.until - END) {
            self.incidents.clear();
        }
        self.now = now;
        self.episodes.retain(|_, it| (now - it.until).abs() <= END);
        self.incidents.retain(|it| now - it.until <= LISTED);
    }

    /// The server has been down from the crash `until` this Unix time. Call it again as that goes on.
    pub fn note_crash(&mut self, crash: &Crash, until: f64) {
        let felt = match crash.clients {
            1 => "the one client was cut off".into(),
            count => format!("all {count} clients were cut off"),
        } + ", and none could connect until it had recovered";
        let part = Part { rank: 0, weight: 0.0, felt, finding: crash_finding(crash) };
        let open = self.open(crash.at as u64);
        open.until = open.until.max(until);
        open.parts.insert(Cause::Crash, part);
    }

    /// Those that last, or have only just ended.
    pub fn incidents(&self) -> Vec<Incident> {
        self.incidents.iter().map(Open::incident).collect()
    }

    /// Whether no cause has shown lately, even for a moment.
    pub fn is_calm(&self) -> bool {
        self.episodes.is_empty()
    }

    /// The start of the newest incident that still shows.
    pub fn ongoing(&self) -> Option<u64> {
        self.incidents.iter().rfind(|it| self.now - it.until <= 2.0 * PAUSE).map(|it| it.start)
    }

    fn extend(&mut self, signal: Signal, second: &Second) {
        let new = || Episode { since: second.since, ..Episode::default() };
        let episode = self.episodes.entry(signal.cause).or_insert_with(new);
        if !signal.is_grave && second.until - episode.since > HABIT {
            return;
        }
        let finding = findings::of(signal.cause, second, &self.usual);
        if episode.is_outdone_by(&finding, signal.held) {
            episode.until = second.until;
            let rival = episode.rival.get_or_insert_with(|| Box::new(new()));
            rival.add(signal, finding, second, &self.usual);
            let Some(rival) = episode.rival.take_if(|it| it.shown_for >= CONFIRMED) else { return };
            *episode = *rival;
        } else {
            episode.rival = None;
            episode.add(signal, finding, second, &self.usual);
        }
        // A stall shows only once it has lasted for a second.
        let is_stall = signal.is_grave && signal.cause == Cause::Lock;
        if episode.incident.is_none() && episode.shown_for >= CONFIRMED - f64::from(is_stall) {
            let joins = |it: &&Open| {
                let is_together = (it.start as f64 - episode.since).abs() <= TOGETHER;
                (is_together && !it.parts.contains_key(&signal.cause))
                    || (episode.is_symptom() && second.until - it.until <= END)
            };
            let start = self.incidents.iter().rfind(joins).map(|it| it.start);
            episode.incident = Some(start.unwrap_or(episode.since as u64));
        }
        if let Some((start, part)) = episode.incident.zip(episode.part()) {
            let open = self.open(start);
            open.until = open.until.max(second.until);
            open.parts.insert(signal.cause, part);
        }
    }

    fn open(&mut self, start: u64) -> &mut Open {
        let at = self.incidents.iter().position(|it| it.start == start).unwrap_or_else(|| {
            self.incidents.push(Open { start, until: start as f64, parts: BTreeMap::new() });
            self.incidents.len() - 1
        });
        &mut self.incidents[at]
    }
}

fn key(finding: &Finding) -> (Cause, Culprit) {
    (finding.cause, Culprit { pid: None, ..finding.culprit.clone() })
}

impl Episode {
    fn add(&mut self, signal: Signal, finding: Finding, second: &Second, usual: &Usual) {
        let seconds = second.until - second.since;
        self.until = second.until;
        self.shown_for += seconds;
        self.shown_as_symptom += if signal.is_symptom { seconds } else { 0.0 };
        // Of seconds that are about as bad, the later has the longer waits to tell of.
        let is_worst = |held: f64, most: f64| held >= 0.9 * most;
        if is_worst(signal.held, self.felt.0) {
            self.felt = (signal.held.max(self.felt.0), findings::felt(second, usual));
        }
        let key = key(&finding);
        if self.suspects.len() == MOST_SUSPECTS && !self.suspects.contains_key(&key) {
            let weights = self.suspects.values().map(|it| it.weight);
            let least = weights.fold(f64::INFINITY, f64::min);
            self.suspects.retain(|_, it| it.weight > least);
        }
        let suspect = self.suspects.entry(key).or_default();
        suspect.weight += signal.held * seconds;
        if is_worst(signal.held, suspect.most_held) {
            suspect.most_held = suspect.most_held.max(signal.held);
            suspect.finding = finding;
        }
    }

    fn is_outdone_by(&self, finding: &Finding, held: f64) -> bool {
        let Some(part) = self.part().filter(|_| self.shown_for >= SETTLED) else { return false };
        held >= UNUSUAL * part.weight / self.shown_for
            && finding.culprit != Culprit::default()
            && key(finding) != key(&part.finding)
    }

    fn is_symptom(&self) -> bool {
        self.shown_as_symptom > self.shown_for / 2.0
    }

    fn part(&self) -> Option<Part> {
        // A culprit shows only in some seconds: a writer's pages reach the disk after it is done.
        let doubt = |culprit: &Culprit| if *culprit == Culprit::default() { 0.5 } else { 1.0 };
        let score = |it: &&Suspect| it.weight * doubt(&it.finding.culprit);
        let finding = &self.suspects.values().max_by(|a, b| score(a).total_cmp(&score(b)))?.finding;
        Some(Part {
            rank: match finding.cause {
                _ if self.is_symptom() => 3,
                // Those that it keeps out are not sessions, and cannot be counted.
                Cause::Connections => 1,
                _ => 2,
            },
            weight: self.suspects.values().map(|it| it.weight).sum(),
            felt: self.felt.1.clone(),
            finding: finding.clone(),
        })
    }
}

impl Open {
    fn incident(&self) -> Incident {
        let mut parts: Vec<&Part> = self.parts.values().collect();
        parts.sort_by(|a, b| a.rank.cmp(&b.rank).then(b.weight.total_cmp(&a.weight)));
        let mut findings = parts.iter().map(|part| part.finding.clone());
        Incident {
            start: self.start,
            end: self.until.ceil() as u64,
            felt: parts.first().map(|part| part.felt.clone()).unwrap_or_default(),
            finding: findings.next().unwrap_or_default(),
            also: findings.collect(),
        }
    }
}

fn crash_finding(crash: &Crash) -> Finding {
    let mut evidence = vec![match crash.is_postmaster {
        true => "the postmaster ended without shutting down".to_owned(),
        false => "the postmaster ended every session, and began recovery".into(),
    }];
    let mut culprit = Culprit::default();
    if let Some((who, signal)) = &crash.victim {
        evidence.push(format!("the culprit died of {signal}"));
        culprit = who.clone();
    }
    let mut remedy = Remedy::new(
        "The server's log names the process that died, and its statement. Never send a server's \
         process SIGKILL: use pg_terminate_backend().",
    );
    if crash.is_out_of_memory {
        evidence.push("the kernel killed a process for lack of memory".into());
        if let Some((who, size)) = crash.largest.as_ref().filter(|(_, size)| *size >= LARGE) {
            evidence.push(format!("the largest backend had {} of its own: {who}", size.human()));
            culprit = if crash.victim.is_some() { culprit } else { who.clone() };
        }
        remedy = Remedy::new("Lower work_mem, or let the memory guard stop such a query first.")
            .with("memory.guard", "on");
    }
    let summary = match (crash.is_out_of_memory, crash.is_postmaster) {
        (true, _) => "the server ran out of memory and crashed",
        (false, true) => "the server crashed",
        (false, false) => "a process of the server died, and it restarted",
    };
    Finding { cause: Cause::Crash, summary: summary.into(), culprit, evidence, remedy }
}
