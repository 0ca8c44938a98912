def handle(request):
    return {"body": "handled"}
