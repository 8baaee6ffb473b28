//! `apply`

use anyhow::Result;
use numasteer_linux::tuning::policy_files::Writers;
use numasteer_model::host::ApplyReport;
use numasteer_model::host::report::Effect;
use numasteer_model::policy::shipped;
use numasteer_model::protocol::{Applied, Request};

use super::render::{self, NotedTable};
use super::replacing;
use super::session::{Session, failure};
use crate::live::client;
use crate::output;

pub fn run(session: &Session, source: &str) -> Result<()> {
    session.refuse_archive()?;
    let report = match through_daemon(session, source)? {
        Some(report) => report,
        None => {
            let writers = if session.root.is_live() { Writers::Trusted } else { Writers::Anyone };
            let policy = session.load_from(source, writers)?.policy;
            session.host.apply(&session.needs(&policy)?).map_err(failure)?
        }
    };
    Ok(output::show(session.options, &report, text)?)
}

fn through_daemon(session: &Session, source: &str) -> Result<Option<ApplyReport>> {
    if !session.root.is_live() {
        return Ok(None);
    }
    let source = match shipped::text(source) {
        Some(_) => source.into(),
        None => {
            std::path::absolute(source).map_or(source.into(), |path| path.display().to_string())
        }
    };
    let consequences = replacing::consequences(session, &source);
    let request = Request::Apply { source: source.clone() };
    let reply = client::call_if_running::<Applied<ApplyReport>>(&session.options.socket, &request)?;
    Ok(reply.map(|Applied { report, pending_restart, .. }| {
        let mut report = report.unwrap_or_else(|| ApplyReport {
            notes: vec!["the daemon runs with --no-host, so no kernel setting was changed".into()],
            ..ApplyReport::default()
        });
        report.notes.push(format!("numasteerd now runs the policy {source}"));
        report.notes.extend(consequences);
        if !pending_restart.is_empty() {
            report
                .notes
                .push(format!("waiting for `engine restart`: {}", pending_restart.join(", ")));
        }
        report
    }))
}

fn text(report: &ApplyReport) -> String {
    let mut table = NotedTable::new(["KEY", "WAS", "WANTED", "RESULT"]);
    for row in [&report.changed, &report.skipped].iter().flat_map(|rows| render::folded(rows)) {
        let result = match row.effect {
            Effect::NeedsRestart => "set; PostgreSQL needs a restart",
            Effect::Unsupported | Effect::Unknown => "skipped",
            Effect::Live | Effect::Unchanged => "set",
        };
        table.row([&row.key, render::or_dash(&row.current), &row.wanted, result], row.note.clone());
    }
    let [changed, same, skipped] =
        [&report.changed, &report.unchanged, &report.skipped].map(Vec::len);
    table.render()
        + &format!("{changed} changed, {same} unchanged, {skipped} skipped.\n")
        + &render::each("Note: ", &report.notes)
}
