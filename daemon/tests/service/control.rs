use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use numasteer_testkit::{PLAIN, Site, complaint, wait_until};
use serde_json::Value;

fn connect(site: &Site) -> UnixStream {
    UnixStream::connect(site.path("socket")).unwrap()
}

fn refusal(stream: &UnixStream) -> Value {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line).unwrap();
    serde_json::from_str::<Value>(&line).unwrap()["error"].take()
}

#[test]
fn bad_requests_are_refused_with_a_reason() {
    let site = Site::running(PLAIN);
    for (request, kind, words) in [
        (b"{\"version\":2,\"command\":\"pause\"}\n".to_vec(), "version", "protocol 2"),
        (b"{\"version\":1,\"command\":\"dance\"}\n".to_vec(), "bad_input", "dance"),
        ([&[b'['; 50_000][..], b"\n"].concat(), "bad_input", "bad message"),
        (vec![b' '; 100_000], "bad_input", "longer than"),
    ] {
        let mut stream = connect(&site);
        let _ = stream.write_all(&request);
        let refusal = refusal(&stream);
        assert_eq!(refusal["kind"], kind);
        assert!(refusal["message"].as_str().unwrap().contains(words), "{refusal}");
    }
    assert_eq!(site.status()["paused"], false);
}

#[test]
fn stuck_clients_hold_up_nobody_and_are_dropped() {
    let site = Site::running(PLAIN);
    let stuck: Vec<UnixStream> = (0..10).map(|_| connect(&site)).collect();
    site.ctl(&["pause"]);
    let mut dripping = connect(&site);
    wait_until("a client that never finishes is cut off", || dripping.write(b" ").is_err());
    for stream in &stuck {
        assert!(refusal(stream)["message"].as_str().unwrap().contains("timed out"));
    }
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let site = Site::running(PLAIN);
    for arguments in [&["status"][..], &["history", "--json"], &["top", "--json"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = site.ctl_command();
        let output =
            command.args(arguments).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{}", complaint(&output));
    }
}
