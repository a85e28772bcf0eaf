module nginx

go 1.27
