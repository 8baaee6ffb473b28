//! Every way of letting go frees the same things, and none needs room on the state disk.
//! Neighbours take systemd, so the lab's `every-way-of-letting-go-frees-a-neighbour` has them.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use numasteer_linux::steering::affinity;
use numasteer_model::Pid;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, program, run, wait_for, wait_until};

use crate::classes::{REPORTS, Session, assert_nice, attach, await_nice, nice_values, weights};

/// A small file system, to which a site's state directory is a link.
struct StateDisk(PathBuf);

/// In this order, so that the site's daemon has ended before the disk goes.
fn site_on_a_small_disk() -> (StateDisk, Site) {
    let (dir, site) = (tempfile::tempdir().unwrap().keep(), Site::new(PLAIN));
    run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=4m,mode=755", "x"]).arg(&dir));
    std::os::unix::fs::symlink(&dir, site.path("state")).unwrap();
    (StateDisk(dir), site)
}

impl StateDisk {
    fn fill(&self) {
        assert!(fs::write(self.0.join("filler"), vec![0; 4 << 20]).is_err());
    }

    fn empty(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for StateDisk {
    fn drop(&mut self) {
        // A test that failed may have left a pooler.
        let mut release = Command::new(program("numasteerd"));
        let _ = release.args(["--release", "--reset-segment", "--state-dir"]).arg(&self.0).output();
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
        let _ = fs::remove_dir(&self.0);
    }
}

#[derive(Clone, Copy, Debug)]
enum Way {
    Pause,
    Rollback,
    Stop,
    Stall,
    Kill,
    Release,
    RollbackWithoutDaemon,
    Removal,
}

pub fn every_way_frees_the_same_things_on_a_full_disk() {
    let (disk, mut site) = site_on_a_small_disk();
    let cluster = Cluster::running(&site, Place::Host);
    let report = Session::open(&cluster, "reports");
    let all_cpus = affinity::get(report.pid).unwrap();
    let is_pinned = |pid| affinity::get(pid).is_ok_and(|cpus| cpus != all_cpus);
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let policy = format!("classes: {REPORTS}\npools: {{reserve: 1, pooler: {{port: {port}}}}}");
    let held = |pooler| {
        let is_weighed = nice_values(report.pid).iter().any(|nice| *nice != 0);
        [is_pinned(cluster.pid()), is_pinned(report.pid), is_weighed, is_pinned(pooler)]
    };
    let await_all_held = |site: &Site| {
        wait_for("all is held", || {
            let pooler = Pid(site.status()["poolers"][0]["pid"].as_u64()? as u32);
            (held(pooler) == [true; 4]).then_some(pooler)
        })
    };

    use Way::*;
    for way in [Pause, Rollback, Stop, Stall, Kill, Release, RollbackWithoutDaemon, Removal] {
        attach(&mut site, &cluster, &policy);
        let pooler = await_all_held(&site);
        disk.fill();
        if matches!(way, Release | RollbackWithoutDaemon | Removal) {
            site.kill_with_watchdog();
            assert_eq!(held(pooler)[..3], [true; 3]);
        }
        match way {
            Pause => _ = site.ctl(&["pause"]),
            Rollback | RollbackWithoutDaemon => _ = site.ctl(&["rollback"]),
            Stop => _ = site.stop(Signal::SIGTERM),
            Stall => site.signal(Signal::SIGSTOP),
            Kill => _ = site.stop(Signal::SIGKILL),
            Release => _ = run(site.daemon_command().arg("--release")),
            Removal => _ = run(site.daemon_command().args(["--release", "--reset-segment"])),
        }
        wait_until(&format!("{way:?} has freed everything"), || held(pooler) == [false; 4]);

        disk.empty();
        match way {
            Pause => _ = site.ctl(&["resume"]),
            Rollback => _ = site.ctl(&["reload"]),
            Stall => site.signal(Signal::SIGCONT),
            _ => continue,
        }
        await_all_held(&site);
        assert_eq!(weights(&site)["by_hand"], 0);
        site.stop(Signal::SIGTERM);
    }
}

pub fn a_lock_holder_is_lifted_on_a_full_disk() {
    let (disk, mut site) = site_on_a_small_disk();
    let cluster = Cluster::running(&site, Place::Host);
    cluster.sql("CREATE TABLE hot ()");
    let classes = "classes: [{name: reports, application: reports, weight: 1},
                             {name: urgent, application: urgent, weight: 300}]";
    attach(&mut site, &cluster, classes);
    let [mut holder, bystander, mut urgent] =
        ["reports", "reports", "urgent"].map(|it| Session::open(&cluster, it));
    holder.ask("BEGIN; LOCK hot; SELECT 1");
    [holder.pid, bystander.pid].into_iter().for_each(|pid| await_nice(pid, 19));
    await_nice(urgent.pid, -5);

    disk.fill();
    let latecomer = Session::open(&cluster, "reports");
    site.wait_for("it is counted", |status| status["clusters"][0]["classes"][0]["backends"] == 3);
    urgent.begin("BEGIN; LOCK hot");
    await_nice(holder.pid, -5);
    assert_nice(bystander.pid, 19);
    assert_nice(latecomer.pid, 0);
    wait_until("status says why", || {
        site.status()["limitations"].to_string().contains("No space left")
    });
    assert!(weights(&site)["by"].is_string() && weights(&site)["reason"].is_null());

    // One that cannot be raised could hold up those that have been.
    let unrecorded = Session::open(&cluster, "urgent");
    await_nice(urgent.pid, 0);
    disk.empty();
    await_nice(latecomer.pid, 19);
    await_nice(unrecorded.pid, -5);
}

pub fn a_purge_deletes_only_what_is_ours_and_of_no_more_use() {
    let root = tempfile::tempdir().unwrap();
    let state = root.path().join("var/lib/numasteer");
    let ours = ["overrides.json", "daemon.lock", "history/history.db", "clusters/a/sized.json"];
    let kept = [
        "dump.sql",
        "journal.json",
        "history/march.db",
        "clusters/notes.txt",
        "clusters/b/shop.dump",
        "clusters/b/cluster/PG_VERSION",
    ];
    let create = |name: &&str| {
        fs::create_dir_all(state.join(name).parent().unwrap()).unwrap();
        fs::write(state.join(name), "x").unwrap();
    };
    let purge = || {
        let script = include_str!("../../../units/debian/postrm");
        run(Command::new("sh")
            .args(["-c", script, "postrm", "purge"])
            .env("DPKG_ROOT", root.path()));
    };
    ours.iter().for_each(create);
    purge();
    assert!(!state.exists());
    ours.iter().chain(&kept).for_each(create);
    purge();
    assert_eq!(ours.map(|name| state.join(name).exists()), [false; 4]);
    assert_eq!(kept.map(|name| state.join(name).exists()), [true; 6]);
}
