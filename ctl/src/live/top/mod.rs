//! `top`: a live view in the terminal, or a stream of JSON lines.

mod heat_map;
mod screen;
mod sessions;
mod stored;
mod terminal;
mod trend;
mod view;
mod widgets;

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::bail;
use numasteer_model::protocol::Request;
use numasteer_model::status::Status;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::screen::Screen;
use self::terminal::{SIGNAL_CHECK, print_line, quits};
use super::client;
use crate::failure::BadInput;
use crate::history::{Store, time};
use crate::{CommonOptions, output};

#[derive(clap::Args)]
#[command(
    after_help = format!(
        "Press q to quit. With --json, it prints one line of status at each refresh, or under --at \
         for each record from then on.\n{}", time::HELP
    )
)]
pub struct Args {
    /// Time between refreshes
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = interval)]
    interval: Duration,
    /// Quit after this many refreshes
    #[arg(long, short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Step through the stored past from this time; no daemon is needed
    #[arg(long, value_name = "TIME", value_parser = time::parse, conflicts_with = "interval")]
    at: Option<u64>,
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = Duration::from_millis(100)..=Duration::from_secs(3600);
    sensible.contains(&interval).then_some(interval).ok_or_else(|| "give 100ms to 1h".into())
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<()> {
    let fetch = || client::ask::<Status>(options, Request::Status);
    if options.json {
        return match args.at {
            Some(at) => stored::stream(&Store::open(options)?, at, args.count),
            None => stream(args, fetch),
        };
    }
    if !io::stdout().is_terminal() {
        bail!(BadInput("top needs a terminal; use `status`, or `top --json`".into()));
    }
    let colour = output::colour_wanted();
    if let Some(at) = args.at {
        let store = Store::open(options)?;
        let screen = stored::screen(&store, at, colour)?;
        return in_terminal(|terminal, stop| {
            stored::show(terminal, screen, &store, args.count, stop)
        });
    }
    let screen = Screen::new(fetch()?, args.interval, colour);
    in_terminal(|terminal, stop| show(terminal, screen, args, stop, fetch))
}

/// `show` is to end once its flag is set.
fn in_terminal(
    show: impl FnOnce(DefaultTerminal, &AtomicBool) -> io::Result<()>,
) -> anyhow::Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let shown = ratatui::try_init().and_then(|terminal| show(terminal, &stop));
    ratatui::restore();
    Ok(shown?)
}

fn stream(args: &Args, fetch: impl Fn() -> anyhow::Result<Status>) -> anyhow::Result<()> {
    for refresh in 0..args.count.unwrap_or(u64::MAX) {
        if refresh > 0 {
            std::thread::sleep(args.interval);
        }
        if !print_line(&fetch()?)? {
            break;
        }
    }
    Ok(())
}

fn show(
    mut terminal: DefaultTerminal,
    mut screen: Screen,
    args: &Args,
    stop: &AtomicBool,
    fetch: impl Fn() -> anyhow::Result<Status>,
) -> io::Result<()> {
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        terminal.draw(|frame| view::draw(frame, &screen))?;
        let next = Instant::now() + args.interval;
        while let Some(left) = next.checked_duration_since(Instant::now()) {
            match event::poll(left.min(SIGNAL_CHECK))?.then(event::read).transpose()? {
                _ if stop.load(Ordering::Relaxed) => return Ok(()),
                Some(Event::Key(key)) if quits(key) => return Ok(()),
                Some(Event::Resize(..)) => _ = terminal.draw(|frame| view::draw(frame, &screen))?,
                _ => {}
            }
        }
        screen.update(fetch());
    }
    Ok(())
}
