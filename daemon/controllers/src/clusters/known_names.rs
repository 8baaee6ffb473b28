//! Whether the server knows the names that a pin gives.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use numasteer_model::placement::Backends;
use numasteer_model::policy::nearest;
use numasteer_postgres::discover::Postmaster;

/// A server that hangs must not hold up the reply for long.
const PATIENCE: Duration = Duration::from_secs(5);

/// As bytes, since a name made from a database of another encoding need not be valid text.
const NAMES: &str = "
    SELECT kind, replace(name, chr(92), chr(92) || chr(92))::bytea
      FROM (SELECT 'database', datname::text FROM pg_database WHERE datallowconn
            UNION SELECT 'role', rolname::text FROM pg_roles WHERE rolcanlogin
            UNION SELECT 'application', application_name FROM pg_stat_activity
                   WHERE application_name NOT IN ('', 'numasteer')) AS known (kind, name)";

/// Each name with its kind.
type Known = Vec<(String, String)>;

pub fn warnings(pin: &Backends, server: Option<Postmaster>, role: Option<String>) -> Vec<String> {
    let Some(server) = server else {
        return vec!["no engine takes connections, so the pin holds nothing for now".into()];
    };
    match ask_in_time(server, role) {
        Ok(known) => unknown(pin, &known),
        Err(why) => vec![format!("the server could not be asked whether it knows the name: {why}")],
    }
}

fn unknown(pin: &Backends, known: &Known) -> Vec<String> {
    let given = [
        ("database", &pin.database, "the server has no database"),
        ("role", &pin.role, "the server has no login role"),
        ("application", &pin.application, "no session has the application name"),
    ];
    let warning = |(kind, name, lack): (&str, &Option<String>, &str)| {
        let name = name.as_ref()?;
        let names = || known.iter().filter(|(of, _)| of == kind).map(|(_, name)| name);
        names().all(|known| known != name).then(|| {
            let hint = nearest(name, names()).map(|near| format!("; did you mean `{near}`?"));
            format!("{lack} `{name}`, so the pin matches nothing{}", hint.unwrap_or_default())
        })
    };
    given.into_iter().filter_map(warning).collect()
}

fn ask_in_time(server: Postmaster, role: Option<String>) -> Result<Known, String> {
    let (answer, answered) = mpsc::channel();
    let work =
        move || _ = answer.send(ask(&server, role.as_deref()).map_err(|why| why.to_string()));
    thread::Builder::new().name("names".into()).spawn(work).map_err(|why| why.to_string())?;
    answered.recv_timeout(PATIENCE).map_err(|_| "it does not answer")?
}

fn ask(server: &Postmaster, role: Option<&str>) -> numasteer_postgres::Result<Known> {
    let mut known = Known::new();
    for row in server.endpoint().with_role(role).connect_briefly()?.query(NAMES, &[])? {
        known.push((row.try_get(0)?, String::from_utf8_lossy(row.try_get(1)?).into()));
    }
    Ok(known)
}
