//! `report`: a stretch of the history as one page.

mod columns;
mod incidents;
mod page;
mod time_axis;

use std::path::PathBuf;

use anyhow::bail;
use numasteer_model::history::Span;
use serde_json::json;

use self::columns::Columns;
use self::page::Report;
use super::{Store, time, why};
use crate::live::wording;
use crate::save::save_page;
use crate::{CommonOptions, output};

#[derive(clap::Args)]
#[command(after_help = time::HELP)]
pub struct Args {
    /// Where the page begins
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = time::parse)]
    since: u64,
    /// Where it ends, if not now
    #[arg(long, value_name = "TIME", value_parser = time::parse)]
    until: Option<u64>,
    /// The file to write
    #[arg(long, value_name = "PAGE")]
    html: PathBuf,
}

pub fn run(args: &Args, options: &CommonOptions) -> anyhow::Result<()> {
    let (asked, store) = (time::between(args.since, args.until)?, Store::open(options)?);
    let Some(first) = store.reader.spans(asked)?.iter().map(|span| span.since).min() else {
        let [since, until] = [asked.since, asked.until].map(time::shown);
        bail!("nothing was recorded between {since} and {until}");
    };
    // The time before the store began is no gap, and would only squeeze the plots.
    let is_beginning = store.reader.before(asked.since)?.is_none();
    let since = if is_beginning { first.max(asked.since) } else { asked.since };
    let within = Span { since, until: asked.until };
    let mut events = store.events(within)?;
    events.retain(|event| event.incident.is_none());
    let last = store.reader.before(within.until + 1)?.and_then(|time| store.at(time).ok());
    let report = Report {
        events,
        incidents: why::incidents(&store, within)?,
        columns: Columns::read(&store, within)?,
        is_uniform: last.is_some_and(|it| wording::is_uniform(it.status.first())),
        is_damaged: store.reader.damaged() > 0,
    };
    let page = page::page(&report)?;
    // The page has names in it, so a new one is for its owner alone.
    save_page(&args.html, &page, 0o600)?;
    store.warn_of_damage();
    let done = json!({"html": args.html.to_string_lossy(), "since": since, "until": within.until});
    let path = numasteer_model::text::printable(&args.html.to_string_lossy());
    Ok(output::show(options, &done, |_| format!("wrote {path}"))?)
}
