//! Running programs, and judging how they ended.

use std::path::PathBuf;
use std::process::{Command, Output};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// `numasteerd` or `numasteerctl`: those that were built with this test, or those in
/// `NUMASTEER_TEST_BIN_DIR`, such as a release's.
pub fn program(name: &str) -> PathBuf {
    let built = || Some(std::env::current_exe().ok()?.parent()?.parent()?.to_owned());
    let dir = std::env::var_os("NUMASTEER_TEST_BIN_DIR").map(PathBuf::from).or_else(built);
    let path = dir.unwrap().join(name);
    assert!(path.exists(), "{} is not built: test with --workspace", path.display());
    path
}

/// What a command that must succeed has printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", complaint(&output));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn send(pid: u64, signal: Signal) {
    let _ = kill(Pid::from_raw(pid.try_into().unwrap()), signal);
}

pub fn complaint(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
pub fn assert_fails(output: &Output, status: i32, words: &str) {
    assert_eq!(output.status.code(), Some(status), "{}", complaint(output));
    assert!(complaint(output).contains(words), "no {words:?} in: {}", complaint(output));
}

/// Root may raise a priority, and the servers are to start from 0 however the tests were started.
pub fn can_weigh() -> bool {
    let mut renice = Command::new("renice");
    let is_plain = renice.args(["0", "-p", &std::process::id().to_string()]).output();
    nix::unistd::Uid::effective().is_root() && is_plain.is_ok_and(|it| it.status.success())
}
