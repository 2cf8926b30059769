from logparity._cli import app

app(prog_name="logparity")
