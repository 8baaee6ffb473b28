//! The parts of `top` that show what the sessions do.

use numasteer_controllers::watch::report as watch;
use numasteer_model::text::known;
use numasteer_model::watch::{Figures, WatchStatus, amount};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::widgets::Table;

use super::widgets::table;
use crate::live::wording;

/// Narrower than this, a session shows only what it did most.
const WIDE: u16 = 70;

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
    const WHO: &str = "DATABASE/ROLE/APPLICATION";
    let all = now.into_iter().flat_map(|now| &now.sessions);
    if width < WIDE {
        let rows = all.map(|it| {
            let most = known(it.time.ranked().first(), |(spent, _)| spent.name().into());
            [it.name(), amount(it.time.total()), most]
        });
        return table(TITLE, [(WHO, Fill(1)), (">BUSY", Length(4)), ("MOSTLY", Length(9))], rows);
    }
    let rows = all.map(|it| {
        let pid = known(it.who.pid, |pid| pid.to_string());
        [it.name(), pid, amount(it.time.total()), watch::time(&it.time)]
    });
    table(
        TITLE,
        [(WHO, Fill(1)), (">PID", Length(7)), (">BUSY", Length(4)), ("SPENT", Fill(1))],
        rows,
    )
}
