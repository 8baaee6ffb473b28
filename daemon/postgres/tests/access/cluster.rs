use std::ffi::OsStr;
use std::fs;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use numasteer_model::policy::EnginePolicy;
use numasteer_postgres::account::Account;
use numasteer_postgres::discover::{Phase, Postmaster};
use numasteer_postgres::install::Installation;
use numasteer_postgres::sql::Endpoint;
use numasteer_testkit::{run, wait_until};
use tempfile::TempDir;

/// A server as its owner would start it. Dropping it ends the server.
pub struct Cluster {
    dir: TempDir,
    bin_dir: PathBuf,
    pub account: Account,
    pub port: u16,
}

impl Cluster {
    pub fn running(encoding: &str) -> Self {
        let cluster = Self::create(None, encoding);
        cluster.start("");
        cluster
    }

    pub fn create(bin_dir: Option<PathBuf>, encoding: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let account = Account::for_engine(&EnginePolicy::default()).unwrap();
        account.create_dir(&dir.path().join("home"), 0o755).unwrap();
        let bin_dir = bin_dir.unwrap_or_else(|| Installation::find(None, None).unwrap().bin_dir);
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let cluster = Self { dir, bin_dir, account, port };
        run(cluster.program("initdb").args(["-N", "--auth=trust", "--locale=C", "-E", encoding]));
        cluster
    }

    pub fn home(&self) -> PathBuf {
        self.dir.path().join("home")
    }

    /// Too long a path for the address of a socket.
    pub fn data_dir(&self) -> PathBuf {
        self.home().join("data".repeat(25))
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = self.account.command(self.bin_dir.join(name));
        command.env("PGDATA", self.data_dir()).env("PGHOST", self.home());
        command.env("PGPORT", self.port.to_string());
        command
    }

    pub fn start(&self, settings: &str) {
        self.start_by(self.program("postgres"), settings);
    }

    /// `settings` are lines for postgresql.conf.
    pub fn start_by(&self, mut command: Command, settings: &str) {
        let usual = format!(
            "port = {}\nunix_socket_directories = '{}'\nlisten_addresses = ''\nfsync = off\n\
             shared_buffers = 32MB\nautovacuum = off\n",
            self.port,
            self.home().display()
        );
        fs::write(self.data_dir().join("postgresql.conf"), usual + settings).unwrap();
        let log = fs::File::create(self.dir.path().join("log")).unwrap();
        let mut child = command.stdin(Stdio::null()).stderr(log).spawn().unwrap();
        std::thread::spawn(move || child.wait());
        wait_until("the server is ready", || {
            self.find().is_some_and(|it| it.phase == Phase::Ready)
        });
    }

    pub fn stop(&self) {
        if let Some(server) = self.find() {
            server.process.signal(Signal::SIGINT).unwrap();
            server.process.signal(Signal::SIGCONT).unwrap();
            wait_until("the server has ended", || !server.process.is_alive());
        }
    }

    pub fn find(&self) -> Option<Postmaster> {
        Postmaster::of(&self.data_dir()).ok().flatten()
    }

    pub fn endpoint(&self) -> Endpoint {
        self.find().unwrap().endpoint()
    }

    pub fn write(&self, name: impl AsRef<Path>, text: &str) {
        let path = self.data_dir().join(name);
        self.account.acting(|| fs::write(path, text)).unwrap().unwrap();
    }

    /// Runs the statements in psql, which passes their bytes on unconverted.
    #[track_caller]
    pub fn psql(&self, database: &[u8], statements: &[&[u8]]) -> String {
        let mut psql = self.program("psql");
        psql.env("PGCLIENTENCODING", "SQL_ASCII").env("PGDATABASE", OsStr::from_bytes(database));
        psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1"]);
        for statement in statements {
            psql.arg("-c").arg(OsStr::from_bytes(statement));
        }
        run(&mut psql)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join("log")).unwrap_or_default()).into()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
        self.stop();
    }
}

#[track_caller]
pub fn assert_reaches(endpoint: &Endpoint, cluster: &Cluster) {
    let mut session = endpoint.connect_anywhere().unwrap();
    let row = session.query_one("SELECT current_setting('data_directory')", &[]).unwrap();
    assert_eq!(Path::new(row.get::<_, &str>(0)), cluster.data_dir());
}
