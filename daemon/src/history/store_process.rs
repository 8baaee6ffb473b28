//! `numasteerd --store` makes every write, so that nothing which SQLite meets in a damaged file can
//! end the daemon. It lasts, since starting a program costs more than a write.
//!
//! It reads a batch from each line, and answers with a line of JSON: `null`, or why it failed.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Arc;

use nix::unistd::Gid;
use numasteer_controllers::runtime::watchdog::own_program;
use numasteer_history::Store;
use numasteer_model::history::Batch;
use signal_hook::consts::SIGTERM;

pub struct StoreProcess {
    state_dir: PathBuf,
    running: Option<Running>,
}

struct Running {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl StoreProcess {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.into(), running: None }
    }

    /// Starts the process if it does not run.
    pub fn write(&mut self, batch: &Batch) -> Result<(), String> {
        self.running.take_if(|it| !matches!(it.child.try_wait(), Ok(None)));
        let mut running = match self.running.take() {
            Some(running) => running,
            None => Running::start(&self.state_dir).map_err(|why| why.to_string())?,
        };
        let failure = running.ask(batch).map_err(|_| running.end())?;
        self.running = Some(running);
        failure.map_or(Ok(()), Err)
    }

    /// Ends the process, which has the files open.
    pub fn close(&mut self) {
        self.running.take().as_mut().map(Running::end);
    }
}

impl Running {
    fn start(state_dir: &Path) -> io::Result<Self> {
        let mut command = own_program("--store", state_dir);
        // Its own group keeps a terminal's Ctrl-C from it.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        Ok(Self { answers: BufReader::new(child.stdout.take().expect("it is piped")), child })
    }

    fn ask(&mut self, batch: &Batch) -> io::Result<Option<String>> {
        let mut input = self.child.stdin.as_ref().expect("it is piped");
        input.write_all((serde_json::to_string(batch)? + "\n").as_bytes())?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer)?)
    }

    /// Waiting closes its input, which ends it.
    fn end(&mut self) -> String {
        let ended = self.child.wait();
        ended.map_or_else(|why| why.to_string(), |status| format!("its writer ended with {status}"))
    }
}

/// The body of `numasteerd --store`. It ends with its input, and so with the daemon.
pub fn store_standard_input(state_dir: &Path, readers: fn() -> Option<Gid>) -> anyhow::Result<()> {
    // systemd signals the whole unit at once, and the daemon's last write comes after that.
    signal_hook::flag::register(SIGTERM, Arc::default())?;
    let mut store = Store::new(state_dir);
    let mut write = |line: &str| -> anyhow::Result<()> {
        let damage = store.write(readers(), &serde_json::from_str(line)?)?;
        damage.inspect(|it| log::warn!(event = "history"; "{it}; a new store takes its place"));
        Ok(())
    };
    for line in io::stdin().lines() {
        let failure = write(&line?).err().map(|why| why.to_string());
        if writeln!(io::stdout(), "{}", serde_json::json!(failure)).is_err() {
            break;
        }
    }
    Ok(())
}
