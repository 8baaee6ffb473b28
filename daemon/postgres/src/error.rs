//! What can go wrong between numasteer and PostgreSQL.

use std::process::{Command, Stdio};

use numasteer_linux::Context;
use postgres::error::SqlState;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    System(#[from] numasteer_linux::Error),
    #[error("{}", describe(.0))]
    Sql(postgres::Error),
    #[error("{0}")]
    Refused(String),
}

impl From<postgres::Error> for Error {
    fn from(error: postgres::Error) -> Self {
        Self::Sql(error)
    }
}

impl Error {
    /// The code of an error that the server raised.
    pub fn sql_state(&self) -> Option<&SqlState> {
        if let Self::Sql(error) = self { error.code() } else { None }
    }
}

/// The driver's own text is only "db error"; the cause is a level down.
fn describe(error: &postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(server), _) => server.message().into(),
        (None, Some(cause)) if cause.to_string() == "password missing" => {
            "the server asks for a password, and its owner's ~/.pgpass has none for it".into()
        }
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// What a program printed; if it failed, its complaint is the error.
pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_owned();
    let output = command.stdin(Stdio::null()).output().at(&program)?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let program = program.display();
        return Err(Error::Refused(format!("{program}: {} ({})", complaint.trim(), output.status)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}
