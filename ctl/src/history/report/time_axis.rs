//! The axis of time that a cluster's plots share, with its gaps and events.

use numasteer_model::history::{Event, EventKind, Span};
use numasteer_model::incident::Incident;

use super::columns::Columns;
use crate::history::time;
use crate::page::chart::{Mark, XAxis};

/// `events` are in the order of time.
pub fn time_axis<'a>(
    columns: &Columns,
    events: impl Iterator<Item = &'a Event>,
    incidents: impl Iterator<Item = &'a Incident>,
) -> XAxis {
    let range = |span: &Span| span.since as i64..span.until as i64;
    let (ticks, format) = ticks(columns.within);
    let tick = |at: u64| (at as i64, time::local(at).strftime(format).to_string());
    let mark = |event: &Event| Mark {
        at: event.unix_time as i64,
        is_decision: event.kind == EventKind::Decision,
        hint: format!("{} {}", time::shown(event.unix_time), event.text),
    };
    XAxis {
        range: range(&columns.within),
        ticks: ticks.into_iter().map(tick).collect(),
        shaded: columns.gaps.iter().map(range).collect(),
        highlighted: incidents.map(|it| it.start as i64..it.end as i64).collect(),
        marks: events.map(mark).collect(),
        ..XAxis::default()
    }
}

/// Round local times, and how to write them.
fn ticks(within: Span) -> (Vec<u64>, &'static str) {
    const MOST: u64 = 7;
    const DAY: u64 = 86_400;
    let steps = [5, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14_400, 21_600, 43_200];
    let least = within.seconds().div_ceil(MOST);
    let step = steps.into_iter().find(|step| *step >= least).unwrap_or(least.next_multiple_of(DAY));
    let offset = |time: u64| i64::from(time::local(time).offset().seconds());
    let [first, last] = [within.since, within.until].map(|it| it.saturating_add_signed(offset(it)));
    let local = (first.next_multiple_of(step)..=last).step_by(step as usize);
    let ticks = local.map(|it| it.saturating_add_signed(-offset(it)));
    let format = match step {
        ..60 => "%H:%M:%S",
        60..21_600 => "%H:%M",
        21_600..DAY => "%a %H:%M",
        _ => "%b %-d",
    };
    (ticks.filter(|it| (within.since..=within.until).contains(it)).collect(), format)
}
