//! Start, the main loop and stop. The loop waits on nothing but its own channel.

mod logging;
mod systemd;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use numasteer_controllers::poolers::keeper_process;
use numasteer_controllers::runtime::release::{self, Cause};
use numasteer_controllers::standby::guard_process;
use numasteer_model::protocol::{Refusal, RefusalKind};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::systemd::Notifier;
use crate::config::files::FileWatch;
use crate::config::{self, Config};
use crate::daemon::Daemon;
use crate::{Cli, control, history, state_dir, watchdog_process};

/// The exit status that Rust gives a panic of the main thread.
const PANICKED: u8 = 101;
const TICK: Duration = Duration::from_secs(1);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Lets an editor, or a tool that writes several files, finish.
const SETTLING: Duration = Duration::from_millis(300);

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::start(cli.log_level);
    end_on_any_panic();
    let outcome = match cli {
        Cli { watchdog: true, .. } => watchdog_process::run(&cli.state_dir),
        Cli { store: true, .. } => {
            history::store_standard_input(&cli.state_dir, control::readers_group)
        }
        Cli { guard_standby: Some(arguments), .. } => guard_process::run(&cli.state_dir, arguments),
        Cli { keep_poolers: Some(arguments), .. } => keeper_process::run(&cli.state_dir, arguments),
        Cli { release: true, .. } => release(&cli),
        _ => run(cli),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if log::log_enabled!(log::Level::Error) {
        log::error!(event = "exit"; "{error:#}");
    } else {
        let _ = writeln!(io::stderr(), "numasteerd: {error:#}");
    }
    let refusal = error.downcast_ref::<Refusal>();
    ExitCode::from(if refusal.is_some_and(|it| it.kind == RefusalKind::BadInput) { 2 } else { 1 })
}

/// With one thread gone the rest would hold pins that nobody tends, and report that all is well.
/// Ending frees the backends, and systemd starts another daemon.
fn end_on_any_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = thread::current();
        let _ = writeln!(
            io::stderr(),
            "numasteerd: the {} thread {panic}",
            thread.name().unwrap_or("unnamed")
        );
        // Not `abort`: a core file could hold a mapped window of the shared buffers.
        signal_hook::low_level::exit(PANICKED.into())
    }));
}

fn release(cli: &Cli) -> anyhow::Result<()> {
    if !cli.state_dir.try_exists()? {
        return Ok(());
    }
    let _claim = state_dir::claim(&cli.state_dir)?;
    release::everything(
        &cli.state_dir,
        if cli.reset_segment { Cause::Removal } else { Cause::Exit },
    )
}

fn run(mut cli: Cli) -> anyhow::Result<()> {
    // Until the host is tuned the other signals kill, which the undo journal allows for.
    let signals = Signals::new([SIGHUP])?;
    cli.state_dir = std::path::absolute(&cli.state_dir)?;
    let loaded = config::load_plain(&cli.policy)?;
    let _claim = state_dir::claim(&cli.state_dir)?;
    let socket = control::Socket::bind(&cli.socket)?;
    let config = Config::start(&cli, loaded)?;
    signals.add_signal(SIGTERM)?;
    signals.add_signal(SIGINT)?;

    let mut notifier = Notifier::ready();
    let daemon = Daemon::start(&cli, config);
    socket.serve(daemon.clone())?;
    let (hang_up, woken) = mpsc::sync_channel(1);
    start_upkeep(daemon.clone(), hang_up.clone(), woken)?;
    let stop = relay(signals, daemon.clone(), hang_up)?;
    let status = daemon.status(None);
    log::info!(
        event = "ready", policy = status.policy_source;
        "numasteerd {} runs the policy {}", status.version, status.policy_source
    );

    // Every other thread has been started by now.
    numasteer_controllers::threads::stay_on_one_node();
    while stop.recv_timeout(TICK).is_err() {
        notifier.report(&daemon.note_present(), daemon.silence());
    }

    notifier.stopping();
    drop(socket);
    daemon.shut_down();
    log::info!(event = "stop"; "stopped; PostgreSQL and the host settings stay as they are");
    Ok(())
}

/// Gives a channel that says when to stop.
fn relay(
    mut signals: Signals,
    daemon: Arc<Daemon>,
    wake: SyncSender<()>,
) -> io::Result<Receiver<()>> {
    let (stop, stopped) = mpsc::channel();
    thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in signals.forever() {
            if signal == SIGHUP {
                daemon.ask_for_reload();
                let _ = wake.try_send(());
            } else {
                let _ = stop.send(());
            }
        }
    })?;
    Ok(stopped)
}

/// Reloads and drift checks can take long, so they have a thread of their own.
fn start_upkeep(daemon: Arc<Daemon>, wake: SyncSender<()>, woken: Receiver<()>) -> io::Result<()> {
    let mut watch = FileWatch::new(move || _ = wake.try_send(())).map_err(|why| {
        io::Error::other(format!(
            "watching the policy files (fs.inotify.max_user_instances?): {why}"
        ))
    })?;
    let work = move || {
        let mut next_check = Instant::now() + UPKEEP_INTERVAL;
        loop {
            daemon.follow_files(&mut watch);
            if Instant::now() >= next_check {
                daemon.check_host();
                next_check = Instant::now() + UPKEEP_INTERVAL;
            }
            if woken.recv_timeout(next_check.saturating_duration_since(Instant::now())).is_ok() {
                thread::sleep(SETTLING);
            }
        }
    };
    thread::Builder::new().name("upkeep".into()).spawn(work).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It runs itself in a process of its own, which is the one that panics.
    #[test]
    fn a_panic_on_any_thread_ends_the_process() {
        const NAME: &str = "service::tests::a_panic_on_any_thread_ends_the_process";
        if std::env::var_os("NUMASTEER_TEST_PANIC").is_some() {
            end_on_any_panic();
            let work = thread::Builder::new().name("steering".into()).spawn(|| panic!("a bug"));
            return drop(work.unwrap().join());
        }
        let mut test = std::process::Command::new(std::env::current_exe().unwrap());
        let ended = test.args(["--exact", NAME]).env("NUMASTEER_TEST_PANIC", "1").output().unwrap();
        assert_eq!(ended.status.code(), Some(PANICKED.into()));
        assert!(String::from_utf8_lossy(&ended.stderr).contains("the steering thread panicked"));
    }
}
