//! `bench` and `waits`, with real servers, pgbench and daemons.

mod live;
mod readme;
mod saved;
mod trial;

use std::process::{Child, Output, Stdio};

use nix::sys::signal::Signal;
use numasteer_postgres::discover::Postmaster;
use numasteer_testkit::Site;
use postgres::Client;
use serde_json::Value;

const CLUSTER: &str = "state/cluster";
const LAUNCH: &str = "version: 1\nengine: {mode: launch, settings: {shared_buffers: 32MB}}\n";
const POOLER: &str = "pools: {pooler: {port: 6432}}\n";

/// A daemon, and the private cluster that it launched.
fn launched(policy: &str) -> Site {
    let site = Site::running(policy);
    site.wait_for("the engine runs", |status| status["engine"]["state"] == "running");
    site
}

fn server_without_daemon() -> Site {
    let mut site = launched(LAUNCH);
    site.stop(Signal::SIGTERM);
    site
}

fn spawn(site: &Site, line: &str) -> Child {
    let mut ctl = site.ctl_command();
    ctl.args(line.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Standard output, and then standard error.
#[track_caller]
fn expect(site: &Site, code: i32, line: &str) -> (String, String) {
    ended(code, spawn(site, line).wait_with_output().unwrap())
}

#[track_caller]
fn json_of(site: &Site, line: &str) -> Value {
    site.json(&Vec::from_iter(line.split(' ')))
}

#[track_caller]
fn ended(code: i32, output: Output) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{out}{err}");
    (out, err)
}

#[track_caller]
fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

fn read(site: &Site, name: &str) -> String {
    std::fs::read_to_string(site.path(name)).unwrap()
}

fn session(site: &Site) -> Client {
    let server = Postmaster::of(&site.path(CLUSTER)).unwrap().unwrap();
    let mut session = server.endpoint().connect_anywhere().unwrap();
    let patient = "SET statement_timeout = 0; SET lock_timeout = 0; SET idle_session_timeout = 0";
    session.batch_execute(patient).unwrap();
    session
}

fn count(site: &Site, rows: &str) -> u64 {
    session(site).execute(&format!("SELECT FROM {rows}"), &[]).unwrap()
}

fn scratch_databases(site: &Site) -> u64 {
    count(site, "pg_database WHERE datname LIKE 'numasteer%'")
}
