//! Acting as another user: in a child process, or on one thread.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, sigprocmask};
use nix::unistd::{Gid, Uid, getpid, getppid, setgid, setgroups, setsid, setuid};

use crate::{Context, Result};

/// Makes `command` run as the user, with the supplementary groups that `Command::uid` would
/// drop. Debian's PostgreSQL reads its TLS key through one.
pub fn run_as(command: &mut Command, uid: Uid, gid: Gid, groups: Vec<Gid>) {
    let switch = move || {
        setgroups(&groups)?;
        setgid(gid)?;
        Ok(setuid(uid)?)
    };
    // SAFETY: between fork and exec the closure makes three system calls and does not allocate.
    unsafe { command.pre_exec(switch) };
}

/// Puts `command` out of reach of our terminal's signals, and unblocks the ones that we block.
pub fn detach(command: &mut Command) {
    let leave = || {
        setsid()?;
        Ok(sigprocmask(SigmaskHow::SIG_SETMASK, Some(&SigSet::empty()), None)?)
    };
    // SAFETY: between fork and exec the closure makes two system calls and does not allocate.
    unsafe { command.pre_exec(leave) };
}

/// Has the kernel send `command` SIGTERM when the thread that spawns it ends, even by SIGKILL.
/// A change of user clears that, so call this after [`run_as`].
pub fn end_with_parent(command: &mut Command) {
    let parent = getpid();
    let bind = move || {
        set_pdeathsig(Signal::SIGTERM)?;
        if getppid() == parent { Ok(()) } else { Err(io::Error::from_raw_os_error(libc::ESRCH)) }
    };
    // SAFETY: between fork and exec the closure makes two system calls and does not allocate.
    unsafe { command.pre_exec(bind) };
}

/// Gives `command` the descriptors and locked memory that a server on io_uring needs, as far as
/// the hard limits allow.
pub fn raise_limits(command: &mut Command) {
    let raise = || {
        for (limit, wanted) in
            [(Resource::RLIMIT_NOFILE, 65536), (Resource::RLIMIT_MEMLOCK, 1 << 30)]
        {
            let (soft, hard) = getrlimit(limit)?;
            setrlimit(limit, soft.max(hard.min(wanted)), hard)?;
        }
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes four system calls and does not allocate.
    unsafe { command.pre_exec(raise) };
}

/// Runs `work` on a short-lived thread whose effective user is `uid`, which is who a Unix
/// socket's peer sees. The rest of the process keeps its own user.
pub fn on_thread_as<T: Send>(uid: Uid, gid: Gid, work: impl FnOnce() -> T + Send) -> Result<T> {
    let switched = || {
        set_effective(libc::SYS_setresgid, gid.as_raw())?;
        set_effective(libc::SYS_setresuid, uid.as_raw())?;
        Ok(work())
    };
    let outcome: io::Result<T> = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, switched)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    outcome.doing(format_args!("acting as user {uid}"))
}

fn set_effective(call: libc::c_long, id: u32) -> io::Result<()> {
    const UNCHANGED: u32 = u32::MAX;
    // SAFETY: the arguments are plain integers. The raw call changes this thread alone,
    // where libc's wrapper would change every thread.
    let result = unsafe { libc::syscall(call, UNCHANGED, id, UNCHANGED) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
