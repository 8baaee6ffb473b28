//! The commands that need a daemon, when there is none or it is not ours.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::Output;

use numasteer_testkit::{PLAIN, Site, assert_fails, complaint};

fn ctl(site: &Site, line: &str) -> Output {
    site.try_ctl(&Vec::from_iter(line.split(' ')))
}

#[test]
fn every_command_says_that_no_daemon_runs_and_has_help() {
    let (stale, absent) = (Site::new(PLAIN), Site::new(PLAIN));
    drop(UnixListener::bind(stale.path("socket")).unwrap());
    let commands = "status,top,history,set a b,reset,pin --role r --node 0,unpin --all,pause,\
                    resume,reload,engine restart";
    for command in commands.split(',') {
        for site in [&stale, &absent] {
            let output = ctl(site, &format!("{command} --json"));
            assert_eq!(output.status.code(), Some(1), "{command}");
            let reply: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(reply["error"].as_str().unwrap().contains("not running"), "{reply}");
        }
        let help = ctl(&stale, &format!("{command} --help"));
        assert!(String::from_utf8_lossy(&help.stdout).contains("--json"), "{command}");
    }
}

#[test]
fn bad_usage_exits_2() {
    let site = Site::new(PLAIN);
    for command in ["pin --node 0", "unpin", "unpin --all --role r", "top", "top --interval 1ms"] {
        let output = ctl(&site, command);
        assert_eq!(output.status.code(), Some(2), "{command}: {}", complaint(&output));
    }
}

#[test]
fn a_daemon_of_another_protocol_is_named_as_such() {
    let site = Site::new(PLAIN);
    let listener = UnixListener::bind(site.path("socket")).unwrap();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).read_line(&mut String::new()).unwrap();
        stream.write_all(b"{\"version\":2,\"ok\":{}}\n").unwrap();
    });
    assert_fails(&ctl(&site, "status"), 1, "control protocol 2");
}
