//! The parts of `top` that show what the sessions do.

use numasteer_controllers::watch::report as watch;
use numasteer_model::text::known;
use numasteer_model::watch::{Figures, WatchStatus, amount};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::widgets::Table;

use super::widgets::table;
use crate::live::wording;

/// From these widths a session has its query id and pid, and then all the ways that it spent its time.
const WIDE: u16 = 76;
const VERY_WIDE: u16 = 120;

/// One of the status's lines, or why there is none.
pub fn line(watch: &WatchStatus, show: fn(&Figures) -> String) -> String {
    watch.now.as_ref().map_or_else(|| wording::unavailable(watch.reason.as_deref()), show)
}

pub fn waits(now: Option<&Figures>) -> Table<'static> {
    let mut waits: Vec<_> = now.into_iter().flat_map(|now| &now.waits).collect();
    waits.sort_by(|a, b| b.1.total_cmp(a.1));
    let rows = waits.into_iter().map(|(event, sessions)| [event.clone(), amount(*sessions)]);
    table("Waits", [("EVENT", Fill(1)), (">SESSIONS", Length(8))], rows)
}

pub fn busiest(now: Option<&Figures>, width: u16) -> Table<'static> {
    const TITLE: &str = "Busiest sessions";
    let (who, busy) = (("DATABASE/ROLE/APPLICATION", Fill(1)), (">BUSY", Length(4)));
    let spent = if width < VERY_WIDE { ("MOSTLY", Length(10)) } else { ("SPENT", Fill(1)) };
    let rows = now.into_iter().flat_map(|now| &now.sessions).map(|it| {
        [
            it.name(),
            known(it.who.query_id, |id| id.to_string()),
            known(it.who.pid, |pid| pid.to_string()),
            amount(it.time.total()),
            match width < VERY_WIDE {
                true => known(it.time.ranked().first(), |(spent, _)| spent.name().into()),
                false => watch::time(&it.time),
            },
        ]
    });
    if width < WIDE {
        return table(
            TITLE,
            [who, busy, spent],
            rows.map(|[who, _, _, busy, spent]| [who, busy, spent]),
        );
    }
    table(TITLE, [who, (">QUERY ID", Length(20)), (">PID", Length(7)), busy, spent], rows)
}
