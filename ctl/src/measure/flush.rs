//! How long the WAL device takes to flush, by PostgreSQL's own pg_test_fsync.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Serialize;

use super::interrupt::{Interrupt, Supervised};
use super::target::Target;

/// The methods that Linux has, each of which reaches stable storage.
pub const METHODS: [&str; 4] = ["open_datasync", "fdatasync", "fsync", "open_sync"];

#[derive(Debug, PartialEq, Serialize)]
pub struct Flush {
    pub wal_sync_method: &'static str,
    /// `None` where the file system does not support the method.
    pub microseconds: Option<f64>,
}

/// Only its first test, of one 8 kB write: that is what a commit waits for.
pub fn measure(
    target: &Target,
    each: Duration,
    interrupt: &Interrupt,
) -> anyhow::Result<Vec<Flush>> {
    let name = format!("numasteer_flush_test_{}", std::process::id());
    let file = target.server.data_dir.join("pg_wal").join(name);
    let mut command = target.command("pg_test_fsync");
    command.arg(format!("--secs-per-test={}", each.as_secs())).arg("--filename").arg(&file);
    let mut child = Supervised::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let mut flushes = Vec::new();
    let mut lines = BufReader::new(child.0.stdout.take().context("no pipe")?).lines();
    while flushes.len() < METHODS.len() && interrupt.check().is_ok() {
        let Some(Ok(line)) = lines.next() else { break };
        flushes.extend(parse(&line));
    }
    child.stop();
    // It removes the file itself when it is stopped, but not when it fails.
    let _ = target.endpoint.account.acting(|| std::fs::remove_file(&file));
    interrupt.check()?;
    if flushes.len() < METHODS.len() {
        let complaint = child.0.stderr.take().map(std::io::read_to_string).transpose()?;
        bail!("pg_test_fsync failed: {}", complaint.unwrap_or_default().trim());
    }
    Ok(flushes)
}

/// `fdatasync   2381.5 ops/sec   420 usecs/op`, or `n/a` after the name.
fn parse(line: &str) -> Option<Flush> {
    let mut words = line.split_whitespace();
    let name = words.next()?;
    let wal_sync_method = METHODS.into_iter().find(|method| *method == name)?;
    let per_second = words.next()?.parse::<f64>().ok().filter(|&rate| rate > 0.0);
    Some(Flush { wal_sync_method, microseconds: per_second.map(|rate| 1e6 / rate) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_and_unsupported_methods_are_read_and_headings_are_not() {
        let time = |line| super::parse(line).map(|flush| flush.microseconds);
        assert_eq!(time("   fdatasync   2000.000 ops/sec  500 usecs/op"), Some(Some(500.0)));
        assert_eq!(time("   open_sync   n/a*"), Some(None));
        assert_eq!(time("   fsync_writethrough   n/a"), None);
        assert_eq!(time("(in wal_sync_method preference order, except fdatasync is"), None);
    }
}
