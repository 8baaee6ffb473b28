//! Classes on a real server, judged by the nice values that the kernel shows.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_linux::steering::{process, slice};
use numasteer_model::Pid;
use numasteer_model::classes::Slice;
use numasteer_testkit::{Cluster, PLAIN, Place, Site, assert_fails, run, send, wait_until};
use serde_json::{Value, json};

pub const REPORTS: &str = "[{name: reports, application: reports, weight: 1}]";

/// A psql that stays connected.
pub struct Session {
    psql: Child,
    pub pid: Pid,
}

impl Session {
    pub fn open(cluster: &Cluster, application: &str) -> Self {
        Self::try_open(cluster, application).expect("the server lets us in")
    }

    /// For a server that may be full, or restarting.
    pub fn open_when_free(cluster: &Cluster, application: &str) -> Self {
        let mut session = None;
        wait_until("the server lets us in", || {
            session = Self::try_open(cluster, application);
            session.is_some()
        });
        session.unwrap()
    }

    fn try_open(cluster: &Cluster, application: &str) -> Option<Self> {
        let mut psql = cluster.psql();
        psql.arg("-q").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut session = Self { psql: psql.spawn().unwrap(), pid: Pid(0) };
        let ask = format!("SET application_name = '{application}'; SELECT pg_backend_pid();");
        writeln!(session.psql.stdin.as_ref()?, "{ask}").ok()?;
        let own = BufReader::new(session.psql.stdout.as_mut()?).lines().next()?.ok()?;
        let is_it = |pid: &Pid| process::own_pid(*pid).is_ok_and(|it| it.to_string() == own);
        session.pid = process::children(cluster.pid()).unwrap().into_iter().find(is_it).unwrap();
        Some(session)
    }

    pub fn begin(&mut self, statements: &str) {
        writeln!(self.psql.stdin.as_ref().unwrap(), "{statements};").unwrap();
    }

    /// They must print one line.
    pub fn ask(&mut self, statements: &str) -> String {
        self.begin(statements);
        BufReader::new(self.psql.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.psql.kill().and_then(|()| self.psql.wait());
    }
}

/// Its own, and its autogroup's where the kernel has them.
pub fn nice_values(pid: Pid) -> Vec<i32> {
    let stat = fs::read_to_string(process::path(pid, "stat")).unwrap();
    let own = stat.rsplit_once(") ").unwrap().1.split(' ').nth(16).unwrap().parse().unwrap();
    let group = fs::read_to_string(process::path(pid, "autogroup")).ok();
    let group = group.and_then(|line| line.split_whitespace().last()?.parse().ok());
    [own].into_iter().chain(group).collect()
}

#[track_caller]
pub fn assert_nice(pid: Pid, nice: i32) {
    assert!(nice_values(pid).iter().all(|it| *it == nice), "{:?}, not {nice}", nice_values(pid));
}

#[track_caller]
pub fn await_nice(pid: Pid, nice: i32) {
    wait_until(&format!("process {pid} has nice {nice}"), || {
        nice_values(pid).iter().all(|it| *it == nice)
    });
}

#[track_caller]
pub fn titled(parent: Pid, words: &str) -> Pid {
    let has_words = |pid: &Pid| process::title(*pid).is_ok_and(|title| title.contains(words));
    let mut found = None;
    wait_until(words, || {
        found = process::children(parent).unwrap().into_iter().find(has_words);
        found.is_some()
    });
    found.unwrap()
}

pub fn attach(site: &mut Site, cluster: &Cluster, rest: &str) {
    let engine = json!({"mode": "attach", "data_dir": cluster.data_dir});
    site.write("policy.yaml", &format!("{PLAIN}engine: {engine}\n{rest}"));
    site.start();
}

pub fn weights(site: &Site) -> Value {
    site.status()["clusters"][0]["weights"].clone()
}

pub fn a_backend_and_its_workers_have_the_weight_of_its_names(place: Place) {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, place);
    attach(&mut site, &cluster, &format!("placement: {{strategy: off}}\nclasses: {REPORTS}"));
    let [mut report, mut web] = ["reports", "web"].map(|it| Session::open(&cluster, it));
    await_nice(report.pid, 19);
    assert_nice(web.pid, 0);

    report.ask("SET application_name = 'web'; SELECT 1");
    await_nice(report.pid, 0);
    web.begin(
        "SET application_name = 'reports';
         SELECT set_config(name, 'on', false) FROM pg_settings
          WHERE name IN ('force_parallel_mode', 'debug_parallel_query');
         SELECT count(*) FROM (SELECT generate_series(1, 1e12::int8)) AS endless",
    );
    let worker = titled(cluster.pid(), "parallel worker");
    await_nice(worker, 19);
    site.wait_for("the worker and its time are counted", |status| {
        let [reports, rest] = [0, 1].map(|at| &status["clusters"][0]["classes"][at]);
        reports["backends"] == 2
            && rest["backends"] == 1
            && reports["cpu_seconds"].as_f64() > Some(0.01)
    });
    assert!(site.ctl(&["status"]).contains("in force, through"));

    site.ctl(&["set", "classes.reports.weight", "50"]);
    [web.pid, worker].into_iter().for_each(|pid| assert_nice(pid, 3));
    assert_fails(
        &site.try_ctl(&["set", "classes.reprots.weight", "5"]),
        2,
        "did you mean `reports`?",
    );
    site.ctl(&["set", "classes", "[]"]);
    [web.pid, worker].into_iter().for_each(|pid| assert_nice(pid, 0));
}

pub fn a_kill_is_made_good_and_the_operator_wins() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Host);
    let [mut ours, before, after] = [(); 3].map(|()| Session::open(&cluster, "reports"));
    let renice = |pid: Pid| run(Command::new("renice").args(["4", "-p", &pid.to_string()]));
    renice(before.pid);
    attach(&mut site, &cluster, &format!("classes: {REPORTS}"));
    await_nice(after.pid, 19);
    renice(after.pid);
    wait_until("both are left to the operator", || weights(&site)["by_hand"] == 2);
    let assert_theirs = || {
        for pid in [before.pid, after.pid] {
            assert_eq!(nice_values(pid), [4, 0][..nice_values(pid).len()]);
        }
    };
    assert_theirs();

    ours.begin("COPY (SELECT 1) TO PROGRAM 'exec sleep 600'");
    let program = titled(ours.pid, "sleep");
    assert_nice(program, 19);
    for (end, again) in [("pause", "resume"), ("rollback", "reload")] {
        site.ctl(&[end]);
        [ours.pid, program].into_iter().for_each(|pid| assert_nice(pid, 0));
        site.ctl(&[again]);
        assert_nice(ours.pid, 19);
    }
    send(program.0.into(), Signal::SIGKILL);
    site.stop(Signal::SIGTERM);
    assert_nice(ours.pid, 0);

    site.start();
    await_nice(ours.pid, 19);
    site.kill_with_watchdog();
    assert_nice(ours.pid, 19);
    attach(&mut site, &cluster, "");
    await_nice(ours.pid, 0);
    assert_theirs();
}

pub fn groups_and_patterns_match_and_a_misspelt_name_is_reported() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Host);
    let us = &cluster.owner.name;
    cluster.sql("CREATE ROLE analysts; CREATE ROLE interns IN ROLE analysts");
    let classes = "classes: [{name: shells, application: 'psql*', weight: 1},
                             {name: typo, role: anlysts, weight: 5},
                             {name: bi, role: analysts, weight: 20}]";
    attach(&mut site, &cluster, classes);
    let [shell, web] = ["psql 2", "web"].map(|it| Session::open(&cluster, it));
    await_nice(shell.pid, 19);
    wait_until("status names the nearest role", || {
        site.status()["limitations"]
            .to_string()
            .contains("no role `anlysts`; did you mean `analysts`?")
    });
    // Being a superuser makes it a member of nothing.
    assert_nice(web.pid, 0);
    cluster.sql(&format!("GRANT interns TO \"{us}\""));
    // A change of the classes has the roles read at once.
    site.ctl(&["set", "classes.typo.weight", "6"]);
    await_nice(web.pid, 7);
}

pub fn whoever_holds_others_up_is_lifted() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Host);
    cluster.sql("CREATE TABLE hot AS SELECT 0 AS count; CREATE TABLE cold ()");
    attach(&mut site, &cluster, &format!("classes: {REPORTS}"));
    let [mut first, mut second, mut bystander, mut web] =
        ["reports", "reports", "reports", "web"].map(|it| Session::open(&cluster, it));
    first.ask("BEGIN; LOCK cold; SELECT 1");
    bystander.ask("BEGIN; SELECT count FROM hot");
    second.ask("BEGIN; UPDATE hot SET count = 1 RETURNING count");
    second.begin("LOCK cold");
    for session in [&first, &second, &bystander] {
        await_nice(session.pid, 19);
    }
    web.begin("UPDATE hot SET count = 2");
    await_nice(second.pid, 0);
    await_nice(first.pid, 0);
    site.wait_for("status shows it", |status| status["clusters"][0]["classes"][0]["lifted"] == 2);
    assert_nice(bystander.pid, 19);

    // The next connection of that pool need not be caught first.
    let next = Session::open(&cluster, "reports");
    site.wait_for("it is lifted", |status| status["clusters"][0]["classes"][0]["lifted"] == 3);
    assert_nice(next.pid, 0);
}

pub fn a_report_gives_way_and_a_lock_holder_goes_first_until_we_let_go() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Host);
    cluster.sql("CREATE TABLE hot AS SELECT 0 AS count");
    attach(&mut site, &cluster, &format!("classes: {REPORTS}"));
    let [mut report, mut holder, mut web] =
        ["reports", "reports", "web"].map(|it| Session::open(&cluster, it));
    // Before Linux 6.12 there is none to be had.
    let has = |pid, wanted| slice::of(pid).unwrap().is_none_or(|it| it == wanted);
    let await_slice = |pid, wanted| wait_until(&format!("{wanted:?}"), || has(pid, wanted));
    report.ask("BEGIN; SELECT 1");
    await_nice(report.pid, 19);
    await_slice(report.pid, Slice::Long);
    report.begin("COPY (SELECT 1) TO PROGRAM 'exec sleep 600'");
    let program = titled(report.pid, "sleep");
    assert!(has(program, Slice::Long));

    holder.ask("BEGIN; UPDATE hot SET count = 1 RETURNING count");
    web.begin("UPDATE hot SET count = 2");
    site.wait_for("the lift", |status| status["clusters"][0]["classes"][0]["lifted"] == 1);
    holder.begin("COMMIT");
    await_slice(holder.pid, Slice::Short);
    assert!(has(web.pid, Slice::Usual));

    site.kill_with_watchdog();
    assert!(has(report.pid, Slice::Long));
    attach(&mut site, &cluster, "");
    [report.pid, program, holder.pid].into_iter().for_each(|pid| await_slice(pid, Slice::Usual));
    send(program.0.into(), Signal::SIGKILL);
}

pub fn what_all_depend_on_is_never_lowered() {
    let mut site = Site::new(PLAIN);
    let mut cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    cluster.configure(
        "wal_level = replica\nmax_wal_senders = 4\nsynchronous_standby_names = sync\n\
         synchronous_commit = local\nautovacuum = on\nautovacuum_naptime = 1",
    );
    cluster.start();
    let slow = "autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1";
    let rows = "SELECT generate_series(1, 200000) AS id";
    cluster.sql("CREATE DATABASE old");
    let mut old = Session::open(&cluster, "setup");
    old.ask(&format!(
        "\\connect old
         CREATE TABLE aged WITH ({slow}, autovacuum_freeze_max_age = 100000, autovacuum_enabled = off) AS {rows};
         CREATE TEMP TABLE burnt (id int);
         DO 'BEGIN FOR i IN 1..110000 LOOP INSERT INTO burnt VALUES (i); COMMIT; END LOOP; END';
         SELECT 1"
    ));
    cluster.sql(&format!("CREATE TABLE fresh WITH ({slow}) AS {rows}"));
    let receivers = ["sync", "async"].map(|name| {
        cluster.owner.create_dir(&site.path(name), 0o700).unwrap();
        let mut receiver = cluster.program("pg_receivewal");
        receiver
            .arg("-h")
            .arg(site.path("theirs"))
            .args(["--synchronous", "-nD"])
            .arg(site.path(name));
        receiver.arg("-d").arg(format!("application_name={name}"));
        Session { psql: receiver.stderr(Stdio::null()).spawn().unwrap(), pid: Pid(0) }
    });
    attach(
        &mut site,
        &cluster,
        "classes: [{name: a, backend: autovacuum, weight: 1}, {name: b, backend: walsender, weight: 1},
                   {name: c, application: urgent, weight: 300}]",
    );
    let pid_of = |condition: &str| {
        let mut pid = None;
        wait_until(condition, || {
            pid = cluster
                .sql(&format!("SELECT pid FROM pg_stat_activity WHERE {condition}"))
                .parse()
                .ok();
            pid.is_some()
        });
        Pid(pid.unwrap())
    };
    let vacuum_of = |table| format!("backend_type = 'autovacuum worker' AND query ~ '{table}'");
    for lowered in [vacuum_of("fresh"), "application_name = 'async'".into()] {
        await_nice(pid_of(&lowered), 19);
    }
    let helpers = ["walwriter", "checkpointer"].map(|kind| format!("backend_type = '{kind}'"));
    for vital in helpers.into_iter().chain([vacuum_of("aged"), "application_name = 'sync'".into()])
    {
        await_nice(pid_of(&vital), -5);
    }
    drop(receivers);
}

pub fn nothing_changes_where_it_may_not_and_status_says_why() {
    let mut site = Site::new(PLAIN);
    let cluster = Cluster::running(&site, Place::Host);
    let report = Session::open(&cluster, "reports");
    attach(
        &mut site,
        &cluster,
        &format!("extends: observe-only\nclasses: {REPORTS}\nneighbours: {{unit: a, weight: 1}}"),
    );
    site.wait_for("it is counted", |status| status["clusters"][0]["classes"][0]["backends"] == 1);
    assert_eq!(weights(&site)["reason"], "the policy has `weights: off`");
    assert!(site.status()["neighbours"][0]["reason"].is_string());
    assert_nice(report.pid, 0);

    site.ctl(&["set", "weights", "on"]);
    await_nice(report.pid, 19);
    cluster.alter(&[("track_activities", "off")]);
    await_nice(report.pid, 0);
    wait_until("it says why", || weights(&site)["reason"].to_string().contains("track_activities"));
    assert_eq!(site.status()["clusters"][0]["classes"][0]["backends"], Value::Null);

    // Placement still has the names of new backends.
    cluster.sql("CREATE DATABASE late");
    let mut late = Session::open(&cluster, "web");
    late.ask("\\connect late\nSELECT 1");
    site.wait_for("it is a tenant", |status| status["tenants"].to_string().contains("late"));
}

pub fn doctor_suggests_a_class_that_the_daemon_takes() {
    let mut site = Site::new(PLAIN);
    let mut cluster = Cluster::create(&site, "theirs", Place::Host, None, &[]);
    let one_cpu = numasteer_linux::steering::affinity::get(Pid(0)).unwrap().first().unwrap();
    let mut taskset = Command::new("taskset");
    taskset.args(["-c", &one_cpu.to_string()]);
    cluster.start_through(taskset);
    let remedy = |site: &Site| {
        let review = site.json(&["doctor", "--data-dir", cluster.data_dir.to_str().unwrap()]);
        let mut findings = review["findings"].as_array().unwrap().iter();
        findings
            .find(|it| it["check"] == "crowding")
            .map(|it| it["remedy"].as_str().unwrap().to_owned())
    };
    let [mut long, mut short] = ["b: i", "web"].map(|it| Session::open(&cluster, it));
    short.begin("\\o /dev/null\nSELECT 1 \\watch 0.02\n");
    assert_eq!(remedy(&site), None);
    long.begin("SELECT count(*) FROM (SELECT generate_series(1, 1e12::int8)) AS endless");
    wait_until("there is a finding", || remedy(&site).is_some());
    let line = remedy(&site).unwrap().replace("Add to the policy: ", "");
    attach(&mut site, &cluster, &line);
    await_nice(long.pid, 19);
    assert_nice(short.pid, 0);
    wait_until("there is nothing left to suggest", || remedy(&site).is_none());
}
