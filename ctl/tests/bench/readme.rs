//! The README's path for a real server, typed into a shell beside one that is under load.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use numasteer_postgres::discover::Postmaster;
use numasteer_testkit::{Site, program, wait_until};

use crate::{CLUSTER, assert_says, count, ended, server_without_daemon};

const README: &str = include_str!("../../../README.md");
const INSTALLED_POLICY: &str = include_str!("../../../units/policy.yaml");

fn commands() -> impl Iterator<Item = &'static str> {
    let (_, section) = README.split_once("## On your own server").unwrap();
    let block = section.split("```").nth(1).unwrap();
    block.lines().skip(1).map(|line| line.split('#').next().unwrap().trim())
}

/// It ends when the server does.
fn load(site: &Site) -> Child {
    let server = Postmaster::of(&site.path(CLUSTER)).unwrap().unwrap();
    let endpoint = server.endpoint();
    let mut pgbench = endpoint.account.command(server.bin_dir.join("pgbench"));
    pgbench.arg("-h").arg(endpoint.host_for_programs().unwrap().unwrap());
    pgbench.args(["-p", &server.port.to_string(), "-U", &endpoint.role]);
    pgbench.args(["-n", "-f-", "-c2", "-R500", "-T600", "postgres"]);
    let quiet = pgbench.stdout(Stdio::null()).stderr(Stdio::null());
    let mut pgbench = quiet.stdin(Stdio::piped()).spawn().unwrap();
    let script = b"SELECT count(*) FROM pg_attribute;\n";
    pgbench.stdin.take().unwrap().write_all(script).unwrap();
    wait_until("it runs", || {
        count(site, "pg_stat_activity WHERE application_name = 'pgbench'") == 2
    });
    pgbench
}

#[test]
fn observe_tune_and_apply() {
    let mut site = server_without_daemon();
    let mut pgbench = load(&site);
    let data_dir = site.path(CLUSTER).display().to_string();
    site.write("policy.yaml", INSTALLED_POLICY);
    fs::create_dir(site.path("policy.d")).unwrap();
    // Other tests have servers too.
    site.write("policy.d/ours.yaml", &format!("engine: {{data_dir: '{data_dir}'}}"));

    let mut done = Vec::new();
    for typed in commands() {
        let words: Vec<&str> = typed.split_whitespace().collect();
        // The lab's group `service` installs the package, and starts its unit.
        let brief = match words[..] {
            ["make", "deb", ..] => continue,
            ["systemctl", "enable", "--now", "numasteer"] => {
                site.start();
                site.wait_for("the engine runs", |status| status["engine"]["state"] == "running");
                done.push("observe");
                continue;
            }
            [_, "tune"] => format!("--duration 2s --data-dir {data_dir}"),
            [_, "tune", "--apply"] => "--duration 2s --runs 4 --turn 1s --warm-up 1s".into(),
            _ => String::new(),
        };
        let ours =
            format!("'{}' --state-dir state --socket socket", program("numasteerctl").display());
        let line = typed.replace("numasteerctl", &ours).replace("/etc/numasteer", ".");
        let mut shell = Command::new("sh");
        shell.current_dir(site.path("")).arg("-ec").arg(format!("umask 022; {line} {brief}"));
        let (shown, _) = ended(0, shell.output().unwrap());
        let is_applying = words.contains(&"--apply");
        assert_says(&shown, if is_applying { "Nothing was kept" } else { "Nothing was changed" });
        done.push(if is_applying { "apply" } else { "tune" });
    }
    assert_eq!(done, ["observe", "tune", "apply"]);
    assert!(!site.path("policy.d/tuned.yaml").exists(), "this small server has nothing to gain");
    assert!(pgbench.try_wait().unwrap().is_none(), "the load was disturbed");
    drop(site);
    pgbench.wait().unwrap();
}
