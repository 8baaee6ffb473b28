//! Reading what pgbench writes.

use anyhow::Context;

#[derive(Debug, PartialEq)]
pub struct Summary {
    pub tps: f64,
    pub failed: u64,
}

pub fn summary(output: &str) -> anyhow::Result<Summary> {
    // PostgreSQL 13 gives two rates; the last leaves out connecting, as later versions do.
    let after = |label: &str| {
        output.lines().rev().find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
    };
    let tps = after("tps = ").and_then(|tps| tps.parse().ok());
    // Before 15 there is no such line: a transaction that fails ends the run with an error.
    let failed = after("number of failed transactions: ").map_or(Some(0), |it| it.parse().ok());
    Ok(Summary {
        tps: tps.with_context(|| format!("pgbench gave no throughput: {}", complaint(output)))?,
        failed: failed.context("pgbench gave no count of failed transactions")?,
    })
}

/// From a transaction log, whose third field is microseconds, or a word for a failure.
pub fn latencies_ms(log: &str) -> impl Iterator<Item = f64> {
    let microseconds = log.lines().filter_map(|line| line.split(' ').nth(2)?.parse::<u64>().ok());
    microseconds.map(|time| time as f64 / 1000.0)
}

/// The first error says what went wrong; hundreds of clients then repeat it.
pub fn complaint(output: &str) -> String {
    let is_error = |line: &&str| line.to_lowercase().contains("error");
    let first = output.lines().position(|line| is_error(&line)).unwrap_or(0);
    output.lines().skip(first).take(3).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_and_the_log_are_read() {
        let output = "number of failed transactions: 3 (0.100%)\nlatency average = 3.1 ms\n\
                      tps = 2581.5 (without initial connection time)\n";
        assert_eq!(summary(output).unwrap(), Summary { tps: 2581.5, failed: 3 });
        assert!(summary("pgbench: error: no such table\n").is_err());
        let older = "tps = 90.5 (including connections establishing)\n\
                     tps = 99.5 (excluding connections establishing)\n";
        assert_eq!(summary(older).unwrap(), Summary { tps: 99.5, failed: 0 });
        let log = "0 1 2500 0 1700000000 1\n1 1 failed 0 1700000000 2\n";
        assert_eq!(latencies_ms(log).collect::<Vec<_>>(), [2.5]);
    }
}
