//! `rollback`

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use numasteer_controllers::host::needs;
use numasteer_model::host::RollbackReport;
use numasteer_model::protocol::Request;

use super::render::{self, NotedTable};
use super::session::{Session, failure};
use crate::live::client;
use crate::output;

/// Whether nothing is left to restore.
pub fn run(session: &Session) -> Result<bool> {
    session.refuse_archive()?;
    let by_daemon = match session.root.is_live() {
        true => client::call_if_running(&session.options.socket, &Request::Rollback)?,
        false => None,
    };
    let (report, released) = match by_daemon {
        Some(report) => (report, Ok(())),
        None if session.root.is_live() => {
            let state_dir = &session.options.state_dir;
            let released = release(state_dir);
            (session.host.rollback(&needs::pool_users(state_dir)).map_err(failure)?, released)
        }
        None => (session.host.rollback(&[]).map_err(failure)?, Ok(())),
    };
    output::show(session.options, &report, text)?;
    released.context("pins, weights or neighbours' limits may remain")?;
    Ok(report.is_complete())
}

/// Frees what a daemon left that was killed along with its watchdog. Only numasteerd has the list.
fn release(state_dir: &Path) -> Result<()> {
    // Where no daemon has run, there is nothing to free.
    if !state_dir.join("daemon.lock").exists() {
        return Ok(());
    }
    let beside_us = std::env::current_exe()?.with_file_name("numasteerd");
    let mut daemon =
        Command::new(if beside_us.is_file() { beside_us } else { "numasteerd".into() });
    daemon.args(["--release", "--state-dir"]).arg(state_dir).env_remove("JOURNAL_STREAM");
    let ended = daemon.output().context("running numasteerd --release")?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
    Ok(())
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
