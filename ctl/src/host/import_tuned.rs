//! `import-tuned`

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use numasteer_controllers::host::tuned;
use numasteer_model::text::printable;

use super::session::Session;
use crate::failure::BadInput;
use crate::output;

pub fn run(session: &Session, profile: &str) -> Result<()> {
    let import = tuned::import(&session.root, profile).map_err(|why| BadInput(why.to_string()))?;
    output::show(session.options, &import, |import| import.policy.clone())?;
    // On a terminal the policy's own comments have just said so.
    if !session.options.json && !io::stdout().is_terminal() {
        for left_out in &import.left_out {
            let _ = writeln!(io::stderr(), "left out: {}", printable(&left_out.to_string()));
        }
    }
    Ok(())
}
