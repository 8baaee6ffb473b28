//! What an attached server needed when it last ran. Once it is down, nothing shows its manager's
//! command line, and a container's programs are not to be had: without this its pages would be
//! taken away just as it restarts.

use std::path::{Path, PathBuf};

use numasteer_linux::durable;
use numasteer_postgres::Result;
use numasteer_postgres::settings::NextStart;
use serde::{Deserialize, Serialize};

const FILE: &str = "sized.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LastRun {
    pub data_dir: PathBuf,
    pub next: NextStart,
}

impl LastRun {
    pub fn store(&self, state_dir: &Path) -> Result<()> {
        // A cluster that is new to the daemon has no directory yet, and is sized again once it has.
        if !state_dir.exists() || Self::load(state_dir).as_ref() == Some(self) {
            return Ok(());
        }
        Ok(durable::store(&state_dir.join(FILE), VERSION, self)?)
    }

    pub fn load(state_dir: &Path) -> Option<Self> {
        let loaded = durable::load(&state_dir.join(FILE), VERSION);
        loaded.inspect_err(|why| log::debug!("{why}")).ok().flatten()
    }
}

/// The larger of what its files say now and what it needed then.
pub(super) fn at_least(
    by_files: Result<NextStart>,
    data_dir: &Path,
    state_dir: &Path,
) -> Result<NextStart> {
    match LastRun::load(state_dir).filter(|last| last.data_dir == data_dir) {
        Some(last) if !by_files.as_ref().is_ok_and(|it| it.size > last.next.size) => Ok(last.next),
        _ => by_files,
    }
}

#[cfg(test)]
mod tests {
    use numasteer_model::Bytes;
    use numasteer_postgres::Error;

    use super::*;

    #[test]
    fn a_stopped_server_keeps_the_pages_that_it_ran_with() {
        let next = |mib| NextStart {
            size: Bytes::mib(mib),
            huge_pages: "on".into(),
            is_system_v: false,
            page_size: None,
        };
        let state = tempfile::tempdir().unwrap();
        LastRun { data_dir: "/v".into(), next: next(900) }.store(state.path()).unwrap();
        let sized = |files, dir: &str| at_least(files, dir.as_ref(), state.path()).unwrap();
        assert_eq!(sized(Ok(next(140)), "/v"), next(900));
        assert_eq!(sized(Err(Error::Refused("no such programs here".into())), "/v"), next(900));
        assert_eq!(sized(Ok(next(2000)), "/v"), next(2000));
        assert_eq!(sized(Ok(next(140)), "/another"), next(140));
    }
}
