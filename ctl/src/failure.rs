//! How a failed command ends: its message and its exit status.

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use numasteer_model::text::printable;

use crate::{Options, output};

/// Bad usage or a bad policy: exit status 2, where any other error gives 1.
#[derive(Debug)]
pub struct BadInput(pub String);

impl fmt::Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

pub fn report(error: &anyhow::Error, options: &Options) -> ExitCode {
    let message = format!("{error:#}");
    if options.json {
        let _ = output::json(&serde_json::json!({ "error": message }));
    }
    let lines: Vec<String> = message.lines().map(printable).collect();
    let _ = writeln!(io::stderr(), "numasteerctl: {}", lines.join("\n"));
    ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
}
