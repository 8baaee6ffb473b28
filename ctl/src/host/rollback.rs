//! `rollback`

use std::path::Path;

use anyhow::Result;
use numasteer_linux::steering::weights;
use numasteer_model::host::RollbackReport;
use numasteer_model::protocol::Request;
use numasteer_postgres::{lineup, neighbours};

use super::Session;
use super::render::{self, NotedTable};
use super::session::failure;
use crate::live::client;
use crate::output;

/// Whether nothing is left to restore.
pub fn run(session: &Session) -> Result<bool> {
    session.refuse_archive()?;
    let by_daemon = match session.root.is_live() {
        true => client::call_if_running(&session.options.socket, &Request::Rollback)?,
        false => None,
    };
    if by_daemon.is_none() && session.root.is_live() {
        release_weights(&session.options.state_dir)?;
    }
    let report = by_daemon.map_or_else(|| session.host.rollback().map_err(failure), Ok)?;
    output::show(session.options, &report, text)?;
    Ok(report.is_complete())
}

/// For a daemon that was killed along with its watchdog.
fn release_weights(state_dir: &Path) -> Result<()> {
    lineup::state_dirs(state_dir).iter().try_for_each(|dir| weights::release(dir))?;
    Ok(neighbours::release(state_dir)?)
}

fn text(report: &RollbackReport) -> String {
    let mut table = NotedTable::new(["KEY", "FOUND", "ORIGINAL", "RESULT"]);
    let groups = [
        (&report.restored, "restored"),
        (&report.left_alone, "left alone"),
        (&report.failed, "FAILED"),
    ];
    for (rows, result) in groups {
        for row in rows {
            table.row(
                [&row.key, render::or_dash(&row.found), &row.original, result],
                row.note.clone(),
            );
        }
    }
    let lost = report.failed.iter().filter(|row| row.is_lost()).count();
    let (restored, left) = (report.restored.len(), report.left_alone.len());
    let mut summary = match report.failed.len() - lost {
        0 if restored + left + lost == 0 => "Nothing to roll back.".into(),
        0 => format!("{restored} restored, {left} left alone."),
        failed => {
            format!(
                "{restored} restored, {left} left alone, {failed} failed; those stay on record."
            )
        }
    };
    if lost > 0 {
        summary += " The damaged journal may have held more.";
    }
    format!("{}{summary}\n{}", table.render(), render::each("Note: ", &report.notes))
}
