//! The commands that need a daemon, when there is none or it is not ours.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Output};

fn ctl(socket: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_numasteerctl"));
    command.args(arguments.split(' ')).arg("--socket").arg(socket).output().unwrap()
}

fn complaint(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[test]
fn every_command_says_that_no_daemon_runs_and_has_help() {
    let dir = tempfile::tempdir().unwrap();
    let stale = dir.path().join("stale");
    drop(UnixListener::bind(&stale).unwrap());
    let commands = "status,top,history,set a b,reset,pin --role r --node 0,unpin --all,pause,\
                    resume,reload,engine restart";
    for command in commands.split(',') {
        for socket in [&stale, &dir.path().join("absent")] {
            let output = ctl(socket, &format!("{command} --json"));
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
    let dir = tempfile::tempdir().unwrap();
    for command in ["pin --node 0", "unpin", "unpin --all --role r", "top", "top --interval 1ms"] {
        let output = ctl(&dir.path().join("absent"), command);
        assert_eq!(output.status.code(), Some(2), "{command}: {}", complaint(&output));
    }
}

#[test]
fn a_daemon_of_another_protocol_is_named_as_such() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("socket");
    let listener = UnixListener::bind(&socket).unwrap();
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).read_line(&mut String::new()).unwrap();
        stream.write_all(b"{\"version\":2,\"ok\":{}}\n").unwrap();
    });
    let output = ctl(&socket, "status");
    assert_eq!(output.status.code(), Some(1));
    assert!(complaint(&output).contains("control protocol 2"), "{}", complaint(&output));
}
