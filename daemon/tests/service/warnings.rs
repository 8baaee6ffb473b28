//! Changes that are carried out, but may not do what the operator meant.

use numasteer_postgres::discover::Postmaster;
use numasteer_testkit::{PLAIN, Site};

const ATTACH: &str = "version: 1\nengine: {mode: attach, data_dir: /nonexistent/numasteer}\n";
const LAUNCH: &str = "version: 1\nengine: {mode: launch, settings: {shared_buffers: 16MB}}\n";

#[track_caller]
fn assert_says(text: &str, words: &str) {
    let unwrapped = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(unwrapped.contains(words), "no {words:?} in\n{text}");
}

#[test]
fn plan_and_apply_say_that_the_engine_is_dropped() {
    let site = Site::running(ATTACH);
    assert!(!site.ctl(&["plan", "policy.yaml"]).contains("Warning"));
    site.ctl(&["set", "placement.strategy", "interleave"]);
    for command in ["plan", "apply"] {
        let said = site.ctl(&[command, "postgres-oltp"]);
        assert_says(&said, "postgres-oltp drops the attached engine");
        assert_says(&said, "overrides stay on top until `numasteerctl reset`: placement.strategy");
    }
    assert_says(&site.log(), "postgres-oltp drops the attached engine");
    site.wait_for("the engine is dropped", |status| status["engine"]["mode"] == "none");
    assert!(!site.ctl(&["plan", "postgres-oltp"]).contains("attached engine"));
}

#[test]
fn settings_for_an_attached_server_are_said_to_do_nothing() {
    let site = Site::running(ATTACH);
    let warning = "only a server that numasteer launches gets engine.settings";
    assert_says(&site.ctl(&["set", "engine.settings.shared_buffers", "16GB"]), warning);
    site.write("other.yaml", &LAUNCH.replace("launch", "attach"));
    assert_says(&site.ctl(&["check", "other.yaml"]), warning);
}

#[test]
fn a_change_under_a_pause_says_that_the_pause_holds() {
    let site = Site::running(PLAIN);
    site.ctl(&["pause"]);
    for change in ["set placement.strategy confine", "reload", "reset", "apply policy.yaml"] {
        let said = site.ctl(&change.split(' ').collect::<Vec<_>>());
        assert_says(&said, "stays paused until `numasteerctl resume`");
    }
    site.ctl(&["resume"]);
    assert!(!site.ctl(&["reload"]).contains("paused"));
}

#[test]
fn a_pin_of_an_unknown_name_gives_the_nearest() {
    let site = Site::running(LAUNCH);
    site.wait_for("the engine runs", |status| status["engine"]["state"] == "running");
    let node = site.json(&["topology"])["nodes"][0]["id"].to_string();
    let server = Postmaster::of(&site.path("state/cluster")).unwrap().unwrap();
    let connect = |database| {
        let mut session = server.endpoint().connect(database).unwrap();
        let settings = "SET default_transaction_read_only = off; SET idle_session_timeout = 0;
                        SET statement_timeout = 0; SET application_name = checkout";
        session.batch_execute(settings).map(|()| session).unwrap()
    };
    let mut session = connect("postgres");
    for statement in [
        "CREATE DATABASE shop ENCODING LATIN1 LOCALE 'C' TEMPLATE template0",
        r#"CREATE ROLE "corp\anna" LOGIN"#,
    ] {
        session.batch_execute(statement).unwrap();
    }
    let not_utf8 = "DO $$BEGIN EXECUTE format('CREATE ROLE %I LOGIN', 'ren' || chr(233)); END$$";
    connect("shop").batch_execute(not_utf8).unwrap();

    let pin = |kind, name| site.ctl(&["pin", kind, name, "--node", &node]);
    for (kind, typed, meant) in [
        ("--database", "shpo", "shop"),
        ("--role", r"corp\ana", r"corp\anna"),
        ("--application", "Checkout", "checkout"),
    ] {
        assert_says(&pin(kind, typed), &format!("matches nothing; did you mean `{meant}`?"));
        assert_eq!(pin(kind, meant).lines().count(), 1, "{meant} is known");
    }
    assert_eq!(site.status()["pins"].as_array().unwrap().len(), 6);
}
