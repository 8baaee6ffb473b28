fn main() -> std::process::ExitCode {
    numasteerd::main()
}
