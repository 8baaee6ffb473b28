//! `top --at`: the same screen, over the stored past.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use numasteer_controllers::watch::report::SESSIONS;
use numasteer_model::history::{ClusterFigures, LONGEST_SPAN, Span};
use numasteer_model::status::Status;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode};

use super::screen::Screen;
use super::terminal::{SIGNAL_CHECK, print_line, quits};
use super::view;
use crate::history::{Recorded, Store};
use crate::live::wording;

const TREND_COLUMNS: u64 = 256;

pub fn stream(store: &Store, at: u64, count: Option<u64>) -> anyhow::Result<()> {
    let mut next = Some(at);
    for _ in 0..count.unwrap_or(u64::MAX) {
        let Some(at) = next else { break };
        let recorded = store.at(at)?;
        let is_read = print_line(&recorded)?;
        next = store.reader.after(recorded.unix_time.max(at))?.filter(|_| is_read);
    }
    Ok(())
}

pub fn screen(store: &Store, at: u64, colour: bool) -> anyhow::Result<Screen> {
    let Recorded { unix_time, status } = store.at(at)?;
    let first = status.clusters.first().map(|it| it.name.clone()).unwrap_or_default();
    let is_uniform = wording::is_uniform(status.first());
    let figure = |it: &ClusterFigures| match is_uniform {
        true => it.series.get(SESSIONS)?.values().map(|state| state.mean()).sum(),
        false => it.remote_share.mean(),
    };
    let mut screen = Screen::new(status, LONGEST_SPAN, colour);
    let width = LONGEST_SPAN.as_secs();
    let mut trend = vec![None; TREND_COLUMNS as usize];
    let within = Span { since: unix_time.saturating_sub(TREND_COLUMNS * width), until: unix_time };
    store.reader.figures(within, |span, figures| {
        let value = figures.0.get(&first).and_then(figure);
        for (back, column) in (0..).zip(trend.iter_mut().rev()) {
            if (span.since + 1..=span.until).contains(&unix_time.saturating_sub(back * width)) {
                *column = value;
            }
        }
    })?;
    (screen.trend, screen.at) = (trend.into(), Some(unix_time));
    Ok(screen)
}

pub fn show(
    mut terminal: DefaultTerminal,
    mut shown: Screen,
    store: &Store,
    count: Option<u64>,
    stop: &AtomicBool,
) -> io::Result<()> {
    terminal.draw(|frame| view::draw(frame, &shown))?;
    let mut left = count.unwrap_or(u64::MAX) - 1;
    while left > 0 && !stop.load(Ordering::Relaxed) {
        match event::poll(SIGNAL_CHECK)?.then(event::read).transpose()? {
            Some(Event::Key(key)) if quits(key) => break,
            Some(Event::Key(key)) => {
                let Some(to) = target(store, shown.at.unwrap_or_default(), key.code) else {
                    continue;
                };
                shown =
                    screen(store, to, shown.colour).unwrap_or_else(|why| blank(to, &why, &shown));
                left -= 1;
            }
            Some(_) => {}
            None => continue,
        }
        terminal.draw(|frame| view::draw(frame, &shown))?;
    }
    Ok(())
}

/// A gap shows no figure of another time.
fn blank(at: u64, why: &anyhow::Error, before: &Screen) -> Screen {
    let screen = Screen::new(Status::default(), LONGEST_SPAN, before.colour);
    Screen { at: Some(at), lost: Some(format!("{why:#}")), ..screen }
}

/// A step goes to the next record, over any gap. A leap goes at least as far, and stays in the store.
fn target(store: &Store, from: u64, key: KeyCode) -> Option<u64> {
    let (is_back, seconds) = match key {
        KeyCode::Left | KeyCode::Right => (key == KeyCode::Left, 0),
        KeyCode::Up | KeyCode::Down => (key == KeyCode::Up, 60),
        KeyCode::PageUp | KeyCode::PageDown => (key == KeyCode::PageUp, 3600),
        KeyCode::Char(bracket @ ('[' | ']')) => (bracket == '[', 86_400),
        _ => return None,
    };
    let before = |time| store.reader.before(time).ok().flatten();
    let after = |time| store.reader.after(time).ok().flatten();
    let step = if is_back { before(from) } else { after(from) }?;
    let leap = if is_back { from.saturating_sub(seconds) } else { from + seconds };
    let leap = leap.clamp(after(0)?, before(i64::MAX.unsigned_abs())?);
    // Within a long record, a leap forward would show the same status again.
    let is_stuck =
        || !is_back && leap < step && store.at(leap).is_ok_and(|it| it.unix_time <= from);
    Some(if seconds == 0 || is_stuck() { step } else { leap })
}
