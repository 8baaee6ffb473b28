//! When the rules cannot be read or written.

use std::fs;
use std::io::{self, Read};
use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::Uid;
use numasteer_linux::steering::process::Process;
use numasteer_testkit::{run, wait_until};

use crate::keeping::backend;
use crate::site::{PASSWORDS_OVER_TCP, Site};

const APP: &str = "CREATE ROLE app LOGIN PASSWORD 'right'";

fn lets_in(site: &Site, role: &str, password: &str) -> bool {
    site.login(site.pooler_port(), role, password).is_ok()
}

#[test]
fn a_pooler_whose_rules_cannot_be_refreshed_lets_no_new_client_in_and_says_why() {
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP]);
    let pids = site.start_poolers();
    let mut client = site.login(site.pooler_port(), "app", "right").unwrap();
    let expect_shut = |site: &mut Site, why: &str| {
        site.tend_until_reason(&format!("the engine cannot be asked: {why}"));
        wait_until("the door is shut", || !lets_in(site, "app", "right"));
    };
    let expect_open = |site: &mut Site| {
        assert_eq!(site.start_poolers(), pids);
        wait_until("the door is open", || lets_in(site, "app", "right"));
    };

    let mut locker = site.engine.connect_anywhere().unwrap();
    let lock = "SET idle_in_transaction_session_timeout = 0; BEGIN; LOCK pg_auth_members";
    locker.batch_execute(lock).unwrap();
    expect_shut(&mut site, "");
    drop(locker);
    expect_open(&mut site);

    backend(&mut client);
    let lock_file = fs::read_to_string(site.data_dir().join("postmaster.pid")).unwrap();
    let pid = numasteer_model::Pid(lock_file.lines().next().unwrap().parse().unwrap());
    let postmaster = Thawed(Process::find(pid).unwrap());
    postmaster.0.signal(Signal::SIGSTOP).unwrap();
    expect_shut(&mut site, "the server did not answer");
    backend(&mut client);
    drop(postmaster);
    expect_open(&mut site);
}

#[test]
fn with_no_slot_to_ask_through_known_rules_stand_for_a_while_and_then_the_door_is_shut() {
    let boss = "CREATE ROLE boss SUPERUSER LOGIN PASSWORD 'right'";
    let mut site = Site::new(PASSWORDS_OVER_TCP, &[APP, boss]);
    let pids = site.start_poolers();
    let mut client = site.login(site.pooler_port(), "app", "right").unwrap();
    backend(&mut client);
    // No look is made meanwhile, so the keeper gets none of the reserved slots.
    let mut superusers = Vec::new();
    wait_until("every slot is taken", || {
        superusers
            .extend(std::iter::from_fn(|| site.login(site.engine.port, "boss", "right").ok()));
        site.engine.connections().is_some_and(|all| all.clients >= all.most)
    });

    let mut let_in = 0;
    site.tend_until("the rules are too old", |site| {
        let is_shut = site.statuses().iter().any(|pooler| pooler.reason.is_some());
        assert!(is_shut || lets_in(site, "app", "right"));
        let_in += usize::from(!is_shut);
        is_shut
    });
    assert!(let_in > 0);
    wait_until("the door is shut", || !lets_in(&site, "app", "right"));
    backend(&mut client);

    drop(superusers);
    assert_eq!(site.start_poolers(), pids);
    wait_until("the door is open", || lets_in(&site, "app", "right"));
}

struct Thawed(Process);

impl Drop for Thawed {
    fn drop(&mut self) {
        let _ = self.0.signal(Signal::SIGCONT);
    }
}

/// Runs the calling test again with mounts of its own, and says whether this is that run.
fn has_own_mounts() -> bool {
    const MARK: &str = "NUMASTEER_TEST_OWN_MOUNTS";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut unshare = Command::new("unshare");
    if !Uid::effective().is_root() {
        unshare.args(["--map-current-user", "--keep-caps"]);
    }
    unshare.arg("--mount").arg(std::env::current_exe().unwrap()).env(MARK, "1");
    let output =
        unshare.args(["--exact", std::thread::current().name().unwrap()]).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}

#[test]
fn poolers_go_on_with_a_full_disk_and_shut_with_one_that_is_read_only() {
    if !has_own_mounts() {
        return;
    }
    let mut site =
        Site::new(PASSWORDS_OVER_TCP, &[APP, "CREATE ROLE stays LOGIN PASSWORD 'right'"]);
    let dir = site.state_dir().join("poolers");
    let mount = |options: &[&str]| run(Command::new("mount").args(options).arg(&dir));
    mount(&["-t", "tmpfs", "-o", "size=1m,mode=755", "none"]);
    let pids = site.start_poolers();
    let mut client = site.login(site.pooler_port(), "stays", "right").unwrap();
    let fill = || {
        let mut filler =
            fs::File::options().append(true).create(true).open(dir.join("filler")).unwrap();
        io::copy(&mut io::repeat(0).take(2 << 20), &mut filler).unwrap_err();
    };

    fill();
    let settings = fs::read(dir.join("node0.ini")).unwrap();
    site.reload();
    site.tend_until("the reload is noted", |_| {
        fs::read(dir.join("node0.ini")).unwrap() != settings
    });
    fill();
    site.sql("ALTER ROLE app PASSWORD 'new'; CREATE ROLE later LOGIN PASSWORD 'right'");
    site.sql("DO $$BEGIN FOR n IN 1..60 LOOP EXECUTE format('CREATE ROLE r%s LOGIN', n); END LOOP; END$$");
    site.tend_until("the changes hold", |site| lets_in(site, "later", "right"));
    assert!(!lets_in(&site, "app", "right"));
    assert_eq!(site.start_poolers(), pids);
    backend(&mut client);

    // The poolers hold their logs open, so the mount itself cannot be made read-only.
    mount(&["--bind", "-o", "ro", dir.to_str().unwrap()]);
    site.sql("DROP ROLE later");
    site.tend_until_reason("Read-only file system");
    assert!(!lets_in(&site, "later", "right"));
    assert_eq!(site.pids(), pids);
    (0..2).for_each(|_| drop(run(Command::new("umount").arg("--lazy").arg(&dir))));
}
