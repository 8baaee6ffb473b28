//! Each way of letting go releases every controller in the registry. It lives beside the standby's
//! tests because a standby is the dearest thing that it has to set up.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

use nix::sys::signal::Signal;
use numasteer_controllers::REGISTRY;
use numasteer_linux::steering::{affinity, process};
use numasteer_model::{CpuSet, Pid};
use numasteer_testkit::{wait_for, wait_until};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use serde_json::json;

use crate::pair::{PORT, Pair};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Pause,
    Stop,
    Stall,
    Kill,
    OfflineRollback,
}

/// A daemon that has something in every controller's hands.
struct Host {
    pair: Pair,
    all_cpus: CpuSet,
    report: Pid,
}

impl Host {
    /// Whether the kernel shows the controller's change. `None` if there is none to see here.
    fn is_held_by(&self, controller: &str, pooler: Pid) -> Option<bool> {
        let is_pinned = |pid| affinity::get(pid).is_ok_and(|cpus| cpus != self.all_cpus);
        Some(match controller {
            "placement" => is_pinned(self.pair.primary.pid()) || is_pinned(self.report),
            "classes" => is_weighted(self.report),
            "standby" => self.pair.copy.with_file_name("readers").is_symlink(),
            "poolers" => is_pinned(pooler),
            // It only looks.
            "activity" => return None,
            // Huge pages stay, as moved pages do. `looking` shows that a pause stops it.
            "huge_pages" => return None,
            "watch" => return None,
            // It holds nothing. `looking` shows that a pause stops it.
            "memory_guard" => return None,
            "host" => return shown_in_the_lab("rollback_is_exact_after_a_kill_at_each_step"),
            "neighbours" => return shown_in_the_lab("every_way_of_letting_go_frees_a_neighbour"),
            "packets" => return shown_in_the_lab("every_way_of_letting_go_restores_the_card"),
            new => panic!("say here how to see what the controller `{new}` holds"),
        })
    }

    fn controllers_where(&self, is_held: bool, pooler: Pid) -> Vec<&'static str> {
        let names = REGISTRY.iter().map(|controller| controller.name);
        names.filter(|name| self.is_held_by(name, pooler) == Some(is_held)).collect()
    }

    /// Returns the pooler.
    fn await_all_held(&self) -> Pid {
        wait_for("every controller holds something", || {
            let pooler = Pid(self.pair.site.status()["poolers"][0]["pid"].as_u64()? as u32);
            self.controllers_where(false, pooler).is_empty().then_some(pooler)
        })
    }
}

/// Host settings and other units are the machine's, so only a guest may have them changed.
fn shown_in_the_lab(scenario: &str) -> Option<bool> {
    let host = include_str!("../../../lab/scenarios/host.py");
    let weights = include_str!("../../../lab/scenarios/weights.py");
    let packets = include_str!("../../../lab/scenarios/packets.py");
    assert!([host, weights, packets].iter().any(|file| file.contains(&format!("def {scenario}("))));
    None
}

fn is_weighted(pid: Pid) -> bool {
    let group = fs::read_to_string(process::path(pid, "autogroup"));
    Stat::from_file(process::path(pid, "stat")).unwrap().nice != 0
        || group.is_ok_and(|line| !line.trim_end().ends_with("nice 0"))
}

pub fn a_pause_a_stop_a_stall_a_kill_and_a_rollback_release_every_controller() {
    let pair = Pair::prepare(None, "");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let main = json!({
        "engine": {"data_dir": pair.primary.data_dir},
        "pools": {"reserve": 1, "pooler": {"port": port}},
        "classes": [{"name": "reports", "application": "reports", "weight": 1}],
    });
    let reads = json!({"engine": {"standby_of": "main", "port": PORT}});
    let policy = json!({"version": 1, "clusters": {"main": main, "reads": reads}});
    pair.site.write("policy.yaml", &policy.to_string());
    let mut psql = pair.primary.psql();
    let mut psql = psql.env("PGAPPNAME", "reports").stdin(Stdio::piped()).spawn().unwrap();
    let report = wait_for("the report has connected", || {
        let query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'reports'";
        pair.primary.sql(query).parse().ok().map(Pid)
    });
    let mut host = Host { all_cpus: affinity::get(report).unwrap(), pair: pair.start(), report };

    for way in [Way::Pause, Way::Stop, Way::Stall, Way::Kill, Way::OfflineRollback] {
        let pooler = host.await_all_held();
        let site = &mut host.pair.site;
        match way {
            Way::Pause => _ = site.ctl(&["pause"]),
            Way::Stop => _ = site.stop(Signal::SIGTERM),
            Way::Stall => site.signal(Signal::SIGSTOP),
            Way::Kill => _ = site.stop(Signal::SIGKILL),
            Way::OfflineRollback => {
                site.kill_with_watchdog();
                assert!(host.controllers_where(true, pooler).contains(&"placement"));
                host.pair.site.ctl(&["rollback"]);
            }
        }
        // A paused daemon still watches the standby's lag, so its readers may stay.
        let kept: &[&str] = if way == Way::Pause { &["standby"] } else { &[] };
        wait_until(&format!("{way:?} has released every controller"), || {
            host.controllers_where(true, pooler) == kept
        });
        let site = &mut host.pair.site;
        match way {
            Way::Pause => _ = site.ctl(&["resume"]),
            Way::Stall => site.signal(Signal::SIGCONT),
            Way::Stop | Way::Kill => site.start(),
            Way::OfflineRollback => {}
        }
    }
    drop(psql.stdin.take());
    assert!(psql.wait().unwrap().success());
}
