fn main() -> std::process::ExitCode {
    numasteerctl::main()
}
