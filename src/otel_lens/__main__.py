from otel_lens.cli import main

main(prog_name="otel-lens")
