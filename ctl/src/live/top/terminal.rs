//! The keys that end `top`, and its lines of JSON.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

pub const SIGNAL_CHECK: Duration = Duration::from_millis(200);

/// False once the reader has gone.
pub fn print_line(status: &impl serde::Serialize) -> anyhow::Result<bool> {
    match writeln!(io::stdout(), "{}", serde_json::to_string(status)?) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

pub fn quits(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || (key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL))
}
