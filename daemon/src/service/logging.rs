//! Logs go to the journal, with fields, or else to standard error.

use std::io::{self, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};
use numasteer_model::text::printable;
use systemd_journal_logger::{JournalLog, connected_to_journal};

struct Logger {
    journal: Option<JournalLog>,
}

pub fn start(level: LevelFilter) {
    let journal = connected_to_journal().then(JournalLog::new).and_then(Result::ok);
    let journal = journal.map(|log| log.add_extra_field("VERSION", env!("CARGO_PKG_VERSION")));
    if log::set_boxed_logger(Box::new(Logger { journal })).is_ok() {
        log::set_max_level(level);
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("numasteer") || metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        // Indented, a further line cannot pass for an entry of its own.
        let lines: Vec<String> = record.args().to_string().lines().map(printable).collect();
        let message = lines.join("\n  ");
        let journaled = self.journal.as_ref().is_some_and(|journal| {
            journal
                .journal_send(&record.to_builder().args(format_args!("{message}")).build())
                .is_ok()
        });
        if !journaled {
            let level = record.level().as_str().to_lowercase();
            let _ = writeln!(io::stderr(), "numasteerd: {level}: {message}");
        }
    }

    fn flush(&self) {}
}
