//! `numasteerd --guard-standby`.

use std::ffi::OsString;
use std::path::Path;

pub fn run(_state_dir: &Path, _arguments: Vec<OsString>) -> anyhow::Result<()> {
    anyhow::bail!("--guard-standby is not built yet")
}
